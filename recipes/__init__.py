"""Ordinary LightningModules and LightningDataModules. None of them knows of the tuner."""
