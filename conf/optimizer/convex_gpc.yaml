# Meta-optimization in its convex form. Each run is an episode.
_target_: lightning_hypertune.optim.ConvexGPC
lr: 1e-2
rollout: 2
leak: 1e-4
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: true  # Follow the shape of the model's scheduler.
file: null  # A controller to go on from, if it exists, and to write. Its settings replace those below.
frozen: false  # Use that controller as it is.
controller:
  _target_: lightning_hypertune.optim.Controller
  history: 4
  gains: scalar
  learner: adagrad
  lr: 1.0
  radius: 1000.0
