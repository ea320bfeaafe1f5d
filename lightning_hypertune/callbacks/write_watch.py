"""Finds out which of the tensors that side passes share with the real model are written to."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..stn.shards import piece


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of the bits of each, which shows a write without a copy to compare with."""
    sums = []
    for tensor in map(piece, tensors):
        kind = torch.int32 if tensor.element_size() >= 4 else torch.int16
        sums.append(tensor.contiguous().view(-1).view(dtype=kind).sum(dtype=kind))
    return torch.stack(sums) if sums else torch.zeros(0)


def _bytes_of(data: Any) -> Any:
    """Bytes in host memory that compare equal only bit for bit, NaN included."""
    if isinstance(data, Tensor):
        return data.detach().cpu().contiguous().view(-1).view(dtype=torch.uint8).numpy()
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


class WriteWatch:
    """A frozen backbone or a stored dataset is too large to copy for every pass, so it is shared."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        self._backups: dict[int, tuple[Any, Any]] | None = None

    @contextmanager
    def keeping_backups(self) -> Iterator[dict[int, tuple[Any, Any]]]:
        """Back up all that is shared, once for all the blocks inside this one."""
        outer = self._backups
        self._backups = {} if outer is None else outer
        try:
            yield self._backups
        finally:
            self._backups = outer

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Afterwards, restore what is shared and has changed, and add its `id` to `written`."""
        with self.keeping_backups() as backups:
            try:
                yield
            finally:
                self._restore(backups)

    def share(self, data: Any) -> None:
        if self._backups is not None and id(data) not in self._backups and data.dtype != object:
            self._backups[id(data)] = data, _bytes_of(data).copy()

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

    def _restore(self, backups: dict[int, tuple[Any, Any]]) -> None:
        for key, (data, backup) in backups.items():
            if np.array_equal(_bytes_of(data), backup):
                continue
            self.written.add(key)
            if isinstance(data, Tensor):
                data.data.copy_(torch.from_numpy(backup).view(data.dtype).view(data.shape))
            else:
                data[...] = backup.view(data.dtype).reshape(data.shape)
