# An FM on MovieLens 100K, with age, gender, occupation, genres, year and the rating's day.
model:
  class_path: FM
data:
  class_path: MovieLens
  init_args:
    context: true
