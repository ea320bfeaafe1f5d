_target_: lightning_hypertune.optim.DoG
lr: 1.0  # A multiplier.
start: 1e-6  # Use 1e-4 with batch normalisation.
averaging: 8.0
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: true  # Follow the shape of the model's scheduler.
