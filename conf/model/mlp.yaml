_target_: lightning_hypertune.recipes.vision.MLP
dropout: 0.0
widths: [256, 256]
optimizer: adam
lr: 1e-3
weight_decay: 0.0
schedule: constant
