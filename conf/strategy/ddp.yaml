# @package trainer
strategy: ddp
devices: 2
