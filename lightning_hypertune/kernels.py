"""Keeps torch off the fused kernels that have no second or forward-mode derivative."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def twice_differentiable(*, recurrent: bool = True) -> Iterator[None]:
    """For attention and RNNs. Without `recurrent`, convolutions keep the libraries that RNNs must lose."""
    # Not their `flags()`, which reads the old TF32 switch, and so raises once `fp32_precision` is set.
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn] if recurrent else []
    with ExitStack() as undo, sdpa_kernel(SDPBackend.MATH):
        for backend in backends:
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield
