"""Worked examples of implicit differentiation: `python -m lightning_hypertune.examples.NAME`."""
