# @package trainer
strategy:
  _target_: lightning_hypertune.fsdp.FSDP2Strategy
  least_block: 1048576  # A block with this many weights is gathered on its own.
  save_distributed_checkpoint: false
devices: 2
