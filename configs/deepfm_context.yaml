# DeepFM on MovieLens 100K, with the fields of fm_context.yaml.
model:
  class_path: DeepFM
data:
  class_path: MovieLens
  init_args:
    context: true
