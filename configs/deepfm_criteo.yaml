# DeepFM on a Criteo sample.
model:
  class_path: DeepFM
data:
  class_path: Criteo
