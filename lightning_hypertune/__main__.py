"""`python -m lightning_hypertune` is the `hypertune` command."""

from .cli import main

if __name__ == "__main__":
    main()
