"""`python -m lightning_hypertune.report` is `hypertune-report`."""

from .command import main

if __name__ == "__main__":
    main()
