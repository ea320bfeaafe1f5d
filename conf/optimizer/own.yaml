# The optimizer that the model's configure_optimizers makes.
_target_: null
