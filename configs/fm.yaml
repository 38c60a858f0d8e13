# An FM on MovieLens 100K, from the user and the film alone.
model:
  class_path: FM
  init_args:
    learning_rate: 0.2
    l2_linear: 3.0e-6
    l2_factors: 3.0e-5
data:
  class_path: MovieLens
