_target_: lightning_hypertune.recipes.vision.AlexNet
dropout: 0.05
channels: [16, 32, 48, 48, 32]
width: 256
optimizer: adam
lr: 2e-3
weight_decay: 0.0
schedule: constant
