# The widely taught DeepFM set-up. It overfits a sample at once; deepfm_criteo.yaml does better.
model:
  class_path: DeepFM
  init_args:
    rank: 4
    hidden: [1024, 512, 256]
    dropout: 0.5
    learning_rate: 0.01
    l2_linear: 0
    l2_factors: 0
    dense_learning_rate: 0.001
    members: 1
data:
  class_path: Criteo
  init_args:
    counts: log
    min_count: 1
    batch_size: 64
trainer:
  max_epochs: 5
patience: null
