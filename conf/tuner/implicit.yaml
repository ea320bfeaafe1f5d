# Implicit differentiation, by conjugate gradients.
_target_: lightning_hypertune.ImplicitCallback
method: cg
