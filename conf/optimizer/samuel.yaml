# Trains a copy of the model at each multiple of its own optimizer's rate.
_target_: lightning_hypertune.optim.SAMUEL
factors: [0.1, 0.3, 1.0, 3.0, 10.0]
restart: 200
seed: 0
