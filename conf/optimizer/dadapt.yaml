_target_: lightning_hypertune.optim.DAdaptAdam
lr: 1.0  # A multiplier.
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: true  # Follow the shape of the model's scheduler.
