_target_: lightning_hypertune.optim.Prodigy
lr: 1.0  # A multiplier.
d_coef: 1.0
safeguard_warmup: false  # Set it if the schedule has a warm-up.
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: true  # Follow the shape of the model's scheduler.
