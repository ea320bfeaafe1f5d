"""Sets examples of the training loader aside."""

import copy
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..errors import SetupError
from .batches import is_indexed


def changed(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with other attributes. `DataLoader` refuses to have some of them assigned."""
    twin = copy.copy(loader)
    vars(twin).update(changes, _iterator=None)
    # Lightning makes a loader again, for distributed runs, from the arguments that it saw it made with.
    for key in [key for key in vars(twin) if key.startswith("__pl_") or key == "__dataset"]:
        del vars(twin)[key]
    return twin


def with_examples(loader: DataLoader[Any], indices: list[int], *, held_out: bool) -> DataLoader[Any]:
    dataset = Subset(loader.dataset, indices)
    old = loader.sampler
    sampler: Any = SequentialSampler(dataset)
    if isinstance(old, WeightedRandomSampler) and not held_out:
        draws = max(1, old.num_samples * len(indices) // len(old.weights))
        sampler = WeightedRandomSampler(old.weights[indices].tolist(), draws, old.replacement, old.generator)
    elif isinstance(old, RandomSampler) and not held_out:
        sampler = RandomSampler(dataset, old.replacement, old._num_samples, old.generator)
    elif isinstance(old, SubsetRandomSampler) and not held_out:
        sampler = RandomSampler(dataset, generator=old.generator)
    batches = (
        None if loader.batch_size is None else BatchSampler(sampler, loader.batch_size, loader.drop_last)
    )
    return changed(loader, dataset=dataset, sampler=sampler, batch_sampler=batches)


def hold_out(loader: Any, share: float) -> tuple[Any, Any]:
    """Split a loader in two: what stays for training, and the `share` that is set aside.

    The split does not depend on the run's seed, so every rank and every resumed run makes the same one.
    """
    remedy = "split the data yourself, and give the held-out part to the callback as val_loader="
    if not is_indexed(loader):
        raise SetupError(f"holdout= needs one DataLoader over a map-style dataset for training; {remedy}")
    if loader.batch_size is None and loader.batch_sampler is not None:
        # A custom batch sampler decides which examples belong together, so set whole batches aside.
        batches = [list(batch) for batch in copy.deepcopy(loader.batch_sampler)]
        again = [list(batch) for batch in copy.deepcopy(loader.batch_sampler)]
        used = [index for batch in batches for index in batch]
        if batches != again or len(set(used)) != len(used) or _keeps_state(loader.batch_sampler, batches):
            raise SetupError(
                f"holdout= cannot split a batch sampler that shuffles or repeats examples; {remedy}"
            )
        kept = len(batches) - _count(len(batches), share)
        return changed(loader, batch_sampler=batches[:kept]), changed(loader, batch_sampler=batches[kept:])
    sampler = loader.sampler
    if type(sampler) not in (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler):
        raise SetupError(f"holdout= cannot split the examples of a {type(sampler).__name__}; {remedy}")
    pool = (
        sorted({int(i) for i in sampler.indices})
        if type(sampler) is SubsetRandomSampler
        else range(len(loader.dataset))
    )
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0)).tolist()
    count = _count(len(pool), share)
    stay, aside = ([pool[i] for i in sorted(part)] for part in (order[count:], order[:count]))
    return with_examples(loader, stay, held_out=False), with_examples(loader, aside, held_out=True)


def _keeps_state(batch_sampler: Any, first_epoch: list[list[int]]) -> bool:
    twin = copy.deepcopy(batch_sampler)
    list(twin)
    return hasattr(twin, "set_epoch") or [list(batch) for batch in twin] != first_epoch


def _count(total: int, share: float) -> int:
    count = round(total * share)
    if not 0 < count < total:
        raise SetupError(f"holdout={share} of {total} would leave one side empty; change it, or add data")
    return count
