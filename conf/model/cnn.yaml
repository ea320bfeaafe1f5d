_target_: lightning_hypertune.recipes.vision.CNN
dropout: 0.0
channels: [8, 16]
stride: 2
width: 256
optimizer: adam
lr: 1e-3
weight_decay: 0.0
schedule: constant
