# DeepFM on a Criteo sample. The penalties suit tens of thousands of rows; lower them for millions.
model:
  class_path: DeepFM
  init_args:
    rank: 8
    learning_rate: 0.02
    l2_linear: 2.0e-4
    l2_factors: 3.0e-2
data:
  class_path: Criteo
  init_args:
    batch_size: 512
