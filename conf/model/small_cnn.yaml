# The CNN without strides, for very small images.
_target_: lightning_hypertune.recipes.vision.CNN
dropout: 0.0
channels: [16, 16]
stride: 1
width: 128
optimizer: adam
lr: 1e-3
weight_decay: 0.0
schedule: constant
