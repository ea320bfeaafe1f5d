# @package _global_
# Your own LightningModule and LightningDataModule. Add their arguments with a plus: +model.width=64
model:
  _target_: ???

data:
  _target_: ???
