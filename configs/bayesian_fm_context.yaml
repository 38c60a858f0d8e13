# The most accurate model here on MovieLens 100K: a Bayesian FM with context and histories.
model:
  class_path: BayesianFM
  init_args:
    rank: 16
    sweeps: 400
    history: {user: movie, movie: user}
    prior: 0.2
    graded: true
    folded_rank: 128
data:
  class_path: MovieLens
  init_args:
    context: true
