_target_: lightning_hypertune.optim.ScheduleFreeAdamW
lr: 2.5e-3
warmup_steps: 0
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: false  # The average takes the place of the model's scheduler.
