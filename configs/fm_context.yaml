# An FM on MovieLens 100K, with age, gender, occupation, genres, year and the rating's day.
model:
  class_path: FM
  init_args:
    learning_rate: 0.1
    l2_linear: 1.0e-5
    l2_factors: 1.5e-4
data:
  class_path: MovieLens
  init_args:
    context: true
