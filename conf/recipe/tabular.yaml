# @package _global_
model:
  _target_: lightning_hypertune.recipes.tabular.Regressor
  dropout: 0.0
  widths: [256, 256]
  optimizer: adam
  lr: 1e-3
  weight_decay: 0.0
  schedule: constant

from_data:
  features: features
  target_scale: target_scale

data:
  _target_: lightning_hypertune.recipes.tabular.TabularData
  dir: data/tabular
  file: null
  target: -1
  drop: []
  decimal: "."
  val_fraction: 0.2
  test_fraction: 0.2
  train_size: null
  batch_size: 64
  split_seed: 0

trainer:
  max_epochs: 200
