# @package trainer
strategy: auto
devices: 1
