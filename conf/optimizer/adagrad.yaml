_target_: torch.optim.Adagrad
lr: 0.01
weight_decay: null  # null keeps the model's, where it means the same.
group_rates: true  # Keep the ratios between the rates of the model's groups.
schedule: true  # Follow the shape of the model's scheduler.
