# The centred STN, amortised.
_target_: lightning_hypertune.STNCallback
method: centered
paper: false
