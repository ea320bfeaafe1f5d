# Differentiation through a few steps of gradient descent.
_target_: lightning_hypertune.ImplicitCallback
method: unrolled
