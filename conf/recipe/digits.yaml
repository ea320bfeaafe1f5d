# @package _global_
defaults:
  - /model: small_cnn
  - _self_

model:
  image_size: 8
  in_channels: 1
  lr: 3e-3

data:
  _target_: lightning_hypertune.recipes.digits.DigitsData
  train_size: 600
  val_size: 500
  test_size: 697
  batch_size: 32
  split_seed: 0

trainer:
  max_epochs: 60
