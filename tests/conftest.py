"""Keep the tests on one thread, offline and quiet."""

import logging
import os

# Set before torch loads, and inherited by the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import lightning  # noqa: F401 (importing it resets its loggers' levels)
import pytest
import pytorch_lightning  # noqa: F401
import torch

torch.set_num_threads(1)
for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)


def pytest_configure(config):
    for message in (
        "does not have many workers",
        "smaller than the logging interval",
        "GPU available but not used",
        "LeafSpec",
    ):
        config.addinivalue_line("filterwarnings", f"ignore:.*{message}")
    config.addinivalue_line(
        "markers", "gpus(count): needs that many CUDA devices, and is skipped without them"
    )


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpus"):
        if torch.cuda.device_count() < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} CUDA devices")


@pytest.fixture
def repeatable():
    """GPU kernels that give the same bits in every run."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
