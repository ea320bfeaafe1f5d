# Wraps the model's own optimizer, whose groups, decay and scheduler stay as they are.
_target_: lightning_hypertune.optim.Mechanic
start: 1e-6
decay: 0.01
