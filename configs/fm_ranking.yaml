# An FM that ranks all films for each user of MovieLens 100K. Each rating is an event.
model:
  class_path: FM
data:
  class_path: MovieLens
  init_args:
    task: ranking
    context: true
