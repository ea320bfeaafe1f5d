# Amortised Delta-STN.
_target_: lightning_hypertune.STNCallback
method: delta
paper: false
