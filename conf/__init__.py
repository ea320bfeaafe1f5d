"""The Hydra configuration of the `hypertune` command."""
