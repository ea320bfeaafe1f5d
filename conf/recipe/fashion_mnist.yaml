# @package _global_
defaults:
  - /model: mlp
  - _self_

model:
  image_size: 28
  in_channels: 1

data:
  _target_: lightning_hypertune.recipes.fashion_mnist.FashionMNISTData
  dir: null
  train_size: 4000
  val_size: 2000
  test_size: null
  batch_size: 128
  split_seed: 0

trainer:
  max_epochs: 60
