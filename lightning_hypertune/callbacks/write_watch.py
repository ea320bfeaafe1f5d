"""Finds out which of the tensors that side passes share with the real model are written to."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _bytes_of(data: Any) -> Any:
    """A copy in host memory that compares equal only bit for bit, NaN included."""
    if isinstance(data, Tensor):
        return data.detach().to("cpu", copy=True).contiguous().view(-1).view(dtype=torch.uint8).numpy()
    return data.copy().reshape(-1).view(np.uint8)


class WriteWatch:
    """A frozen backbone or a stored dataset is too large to copy for every pass, so it is shared."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        self._backups: dict[int, tuple[Any, Any]] | None = None

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Back up all that is shared. Afterwards, restore what changed and add its `id` to `written`."""
        self._backups = {}
        try:
            yield
        finally:
            backups, self._backups = self._backups, None
            for key, (data, backup) in backups.items():
                if np.array_equal(_bytes_of(data), backup):
                    continue
                self.written.add(key)
                if isinstance(data, Tensor):
                    data.data.copy_(torch.from_numpy(backup).view(data.dtype).view(data.shape))
                else:
                    data[...] = backup.view(data.dtype).reshape(data.shape)

    def share(self, data: Any) -> None:
        if self._backups is not None and id(data) not in self._backups and data.dtype != object:
            self._backups[id(data)] = data, _bytes_of(data)

    def check(self, tensor: Tensor, version: int) -> None:
        """Call it after a pass, with the version that a shared tensor had before."""
        if tensor._version == version:
            return
        self.written.add(id(tensor))
        if self._backups is None:
            warnings.warn(
                f"A step began to write to a tensor of shape {tuple(tensor.shape)}, and one extra write by a "
                "tuning pass has reached it. Register it as a buffer to have it protected from the start.",
                stacklevel=2,
            )
