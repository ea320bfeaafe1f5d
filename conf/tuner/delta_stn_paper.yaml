# Delta-STN in its paper's set-up.
_target_: lightning_hypertune.STNCallback
method: delta
paper: true
