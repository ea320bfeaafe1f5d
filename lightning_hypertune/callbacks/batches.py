"""Batches for side passes, from the data of a user's loader but without touching that loader."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from .randomness import generators_in
from .sandbox import Sandbox


class UnusableLoader(Exception):
    """The message completes a sentence that begins with the loader's name."""


def is_indexed(loader: Any) -> bool:
    """Whether the loader's batches can be made again from its dataset, its sampler and its `collate_fn`."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
    )


def twin_of(loader: Any) -> Any:
    """A loader to iterate in place of the user's, whose workers, generator and counters stay as they are."""
    twin = copy.copy(loader)
    if isinstance(loader, DataLoader):
        vars(twin).update(dataset=copy.copy(loader.dataset), generator=torch.Generator(), _iterator=None)
    return twin


class _Shuffle:
    """Endless shuffled passes over `items`. The nth draw depends on the seed alone, so runs can resume."""

    def __init__(self, items: Sequence[Any], size: int | None, seed: int) -> None:
        self._items, self._size, self._seed = items, size, seed
        self._order: tuple[int, Any] = (-1, None)
        self.first = 0

    def __getitem__(self, number: int) -> Any:
        size = min(self._size or 1, len(self._items))
        epoch, place = divmod(number, len(self._items) // size)
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._items))
        chosen = [self._items[index] for index in self._order[1][place * size : (place + 1) * size]]
        return chosen if self._size else chosen[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, count(self.first))


class Batches:
    """Shuffled batches of at most `size` examples (exactly `size` if `exact`), or a stream's own batches.

    Call it inside `borrowed_randomness`.
    """

    def __init__(
        self,
        loader: Any,
        seed: int,
        *,
        size: int | None = None,
        exact: bool = False,
        workers: bool = True,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self._loader = loader
        self._seed = seed
        self._workers = min(getattr(loader, "num_workers", 0), 2) if workers else 0
        self._shuffle: _Shuffle | None = None
        self._iterator: Iterator[Any] | None = None
        self._next = -1
        # How many examples all ranks hold, and how many draws go through them once. None if unknown.
        self.examples: int | None = None
        self.per_pass = len(loader) if isinstance(loader, list | tuple) else None
        if isinstance(loader, Iterator) or isinstance(getattr(loader, "dataset", None), Iterator):
            raise UnusableLoader("is an iterator, which reading would use up; pass a DataLoader or a list")
        # The training loader may draw from the same ones.
        self._generators = generators_in([getattr(loader, key, None) for key in ("dataset", "collate_fn")])
        if not is_indexed(loader):
            return
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if type(sampler) is BatchSampler:
            size = size if size and exact else min(size or sampler.batch_size, sampler.batch_size)
            sampler = sampler.sampler
        else:
            size = None
        # A sampler may have a generator or an epoch counter of its own.
        with Sandbox()(sampler):
            items = list(sampler)
        if not items:
            raise UnusableLoader("is empty; give it some data")
        if size:
            self.examples = len(items) * (ranks if isinstance(sampler, DistributedSampler) else 1)
        if size and not isinstance(sampler, DistributedSampler) and len(items) >= ranks:
            items = items[rank::ranks]
        self._shuffle = _Shuffle(items, size, seed)
        self.per_pass = max(1, len(items) // (size or 1))

    def draw(self, number: int) -> Any:
        """The batch of that number. A stream gives its next one instead."""
        if self._shuffle is not None and (number != self._next or not self._workers):
            self._shuffle.first = number
            self._iterator = None
        self._next = number + 1
        for _ in range(2):
            if self._iterator is None:
                self._iterator = self._start()
            with suppress(StopIteration), Sandbox()(self._generators):
                return next(self._iterator)
            self._iterator = None
        raise UnusableLoader("is empty; give it some data")

    def _start(self) -> Iterator[Any]:
        loader = self._loader
        if self._shuffle is None:
            return iter(twin_of(loader))
        sampling: dict[str, Any] = {"batch_sampler": self._shuffle}
        if loader.batch_sampler is None:
            sampling = {"sampler": self._shuffle, "batch_size": None}
        return iter(
            DataLoader(
                loader.dataset,
                **sampling,
                collate_fn=loader.collate_fn,
                num_workers=self._workers,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context if self._workers else None,
                generator=torch.Generator().manual_seed(self._seed),
            )
        )
