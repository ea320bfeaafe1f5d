# @package _global_
defaults:
  - /model: alexnet
  - _self_

model:
  image_size: 32
  in_channels: 3

data:
  _target_: lightning_hypertune.recipes.cifar10.CIFAR10Data
  dir: data/cifar10
  train_size: 4000
  val_size: 1000
  test_size: null
  batch_size: 64
  split_seed: 0

# With the model's 8 dropouts, the 15 hyperparameters of the STN paper.
tuner:
  augment: [scale_noise, hue, contrast, saturation, brightness, cutout_size, cutout_holes]
  exclude: [weight_decay, label_smoothing]
  start:
    "augment/*": 0.05
    augment/cutout_size: 4
    augment/cutout_holes: 1

trainer:
  max_epochs: 25
