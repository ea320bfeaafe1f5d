# The Self-Tuning Network in its paper's set-up.
_target_: lightning_hypertune.STNCallback
method: stn
paper: true
