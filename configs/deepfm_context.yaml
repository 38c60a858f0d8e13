# DeepFM on MovieLens 100K, with the fields of fm_context.yaml.
model:
  class_path: DeepFM
  init_args:
    learning_rate: 0.1
    l2_linear: 1.0e-5
    l2_factors: 2.0e-4
    dropout: 0.2
    dense_learning_rate: 3.0e-3
data:
  class_path: MovieLens
  init_args:
    context: true
