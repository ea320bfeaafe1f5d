# Meta-optimization. Each run is an episode.
_target_: lightning_hypertune.optim.GPC
lr: 1e-3
rollout: 2
normalise: true
clip: null
replay: false
leak: 0.0
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: true  # Follow the shape of the model's scheduler.
file: null  # A controller to go on from, if it exists, and to write. Its settings replace those below.
frozen: false  # Use that controller as it is.
controller:
  _target_: lightning_hypertune.optim.Controller
  history: 16
  gains: scalar
  learner: adam
  lr: 3e-3
  radius: 1000.0
