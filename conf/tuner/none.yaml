# A plain run.
_target_: null
