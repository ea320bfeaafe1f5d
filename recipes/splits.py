"""Training, validation and test sets held in memory as tensors."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from .files import DataError


class Rows(TensorDataset):
    """Tensors whose batches are gathered by one indexing operation each, not row by row."""

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        rows = torch.as_tensor(indices)
        return tuple(tensor.index_select(0, rows) for tensor in self.tensors)


def collate(batch: Any) -> tuple[Tensor, ...]:
    """Pass on a batch from `Rows`; stack the single rows that wrappers such as ConcatDataset give."""
    return batch if isinstance(batch, tuple) else tuple(default_collate(batch))


class Splits(NamedTuple):
    train: Rows
    val: Rows
    test: Rows


class InMemoryData(L.LightningDataModule, ABC):
    """Loaders over the three sets that `load` returns. The data is read once, on first use."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        require_counts(batch_size=batch_size)
        self.batch_size = batch_size

    @abstractmethod
    def load(self) -> Splits:
        """Read the data, downloading it if need be."""

    @cached_property
    def splits(self) -> Splits:
        return self.load()

    def prepare_data(self) -> None:
        # Lightning runs this on one rank first, so that only one downloads.
        _ = self.splits

    def loader(self, rows: Rows, *, shuffle: bool = False) -> DataLoader:
        return DataLoader(rows, self.batch_size, shuffle=shuffle, collate_fn=collate)

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.splits.train, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.splits.val)

    def test_dataloader(self) -> DataLoader:
        return self.loader(self.splits.test)


def require_counts(**counts: int | None) -> None:
    """Refuse any size that is neither None nor a positive integer."""
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise DataError(f"{name} must be a positive integer, not {count!r}.")


def draw(available: int, seed: int, **sizes: int | None) -> list[Tensor]:
    """Return disjoint random row numbers for each size, in order. A size of None takes the rest.

    The global random state is not used, so every training seed sees the same split.
    """
    require_counts(**sizes)
    taken = sum(size or 0 for size in sizes.values())
    if taken + (None in sizes.values()) > available:
        asked = " and ".join(f"{name}={size}" for name, size in sizes.items() if size)
        raise DataError(f"The data has {available} examples, too few for {asked or 'a run'}. Ask for fewer.")
    order = torch.randperm(available, generator=torch.Generator().manual_seed(seed))
    counts = [size or available - taken for size in sizes.values()]
    return list(order[: sum(counts)].split(counts))


def image_rows(images: Tensor, labels: Tensor, rows: Tensor) -> Rows:
    """Return the chosen 8-bit images scaled to [0, 1], with their labels."""
    return Rows(images[rows].float().div_(255), labels[rows].long())
