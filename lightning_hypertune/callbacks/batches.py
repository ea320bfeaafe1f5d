"""Batches for side passes, from the data of a user's loader but without touching that loader."""

import copy
import zlib
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from itertools import count
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from .randomness import generators_in, reseed
from .ranks import Ranks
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


def _items_of(sampler: Any, seed: int, ranks: int) -> list[Any]:
    """One epoch of a sampler, as far as possible the same on every rank and in a resumed run."""
    # Lightning may or may not have put in its DistributedSampler yet.
    if type(sampler) is DistributedSampler and ranks > 1:
        return list(range(len(cast(Sized, sampler.dataset))))
    if type(sampler) is RandomSampler and len(sampler) == len(sampler.data_source):
        return list(range(len(sampler)))
    reseed(seed, torch.device("cpu"))
    # A sampler may have a generator or an epoch counter of its own.
    with Sandbox()(sampler):
        return list(sampler)


def _differ(ranks: Ranks, items: list[Any]) -> bool:
    return len(set(ranks.gather(zlib.crc32(repr(items).encode())))) > 1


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

    With `ranks`, each rank draws from its own share. Call it inside `borrowed_randomness`.
    """

    def __init__(
        self,
        loader: Any,
        seed: int,
        *,
        size: int | None = None,
        exact: bool = False,
        workers: bool = True,
        ranks: Ranks | None = None,
    ) -> None:
        rank, shares = (0, 1) if ranks is None else (ranks.rank, ranks.count)
        # Any other stream has to share itself out, as it does for Lightning.
        if isinstance(loader, list | tuple) and len(loader) >= shares > 1:
            loader = loader[rank::shares]
        self._loader = loader
        self._seed = seed
        self._workers = min(getattr(loader, "num_workers", 0), 2) if workers else 0
        self._shuffle: _Shuffle | None = None
        self._iterator: Iterator[Any] | None = None
        self._next = 0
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
        items = _items_of(sampler, seed, shares)
        if not items:
            raise UnusableLoader("is empty; give it some data")
        # A sampler that gives each rank other items has shared them out already.
        shared_out = ranks is not None and shares > 1 and _differ(ranks, items)
        if size:
            self.examples = len(items) * (shares if shared_out else 1)
        if not shared_out and len(items) >= shares:
            size = size and min(size, len(items) // shares)
            items = items[rank::shares]
        self._shuffle = _Shuffle(items, size, seed)
        self.per_pass = max(1, len(items) // (size or 1))

    def draw(self, number: int) -> Any:
        """The batch of that number. A stream cannot go back, but skips ahead, as a resumed run needs."""
        expected, self._next = self._next, number + 1
        if self._shuffle is None:
            for _ in range(expected, number):
                self._read()
        elif number != expected or not self._workers:
            self._shuffle.first = number
            self._iterator = None
        return self._read()

    def sample(self) -> Any:
        """A batch for a trial pass."""
        return self._read() if self._shuffle is None else self.draw(0)

    def _read(self) -> Any:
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
