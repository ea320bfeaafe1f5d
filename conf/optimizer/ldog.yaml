defaults:
  - dog
  - _self_

_target_: lightning_hypertune.optim.LDoG
