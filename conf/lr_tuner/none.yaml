# The learning rate is left as it is.
_target_: null
