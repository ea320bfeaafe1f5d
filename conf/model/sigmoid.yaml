# A deep stack of sigmoid layers, for pretraining.method.
_target_: lightning_hypertune.recipes.sigmoid.SigmoidNet
widths: [128, 128, 128, 128, 128]
optimizer: adam
lr: 1e-3
weight_decay: 0.0
schedule: constant
