# An FM on MovieLens 100K, from the user and the film alone.
model:
  class_path: FM
data:
  class_path: MovieLens
