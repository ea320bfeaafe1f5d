# @package _global_
defaults:
  - fashion_mnist
  - override /model: cnn
  - _self_

data:
  _target_: lightning_hypertune.recipes.corrupted.CorruptedData
  corruption: rotation
  severity: 1.0

tuner:
  augment: image
