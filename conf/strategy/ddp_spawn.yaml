# @package trainer
strategy: ddp_spawn
devices: 2
