"""k-fold cross-validation on a training loader."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from sklearn.model_selection import KFold
from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from ..callbacks import internals
from ..callbacks.batches import is_indexed
from ..callbacks.training_data import changed, with_examples
from ..errors import SetupError

_SAMPLERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def part_of(loader: Any, fold: int, folds: int, *, held_out: bool) -> Any:
    """One fold of the loader's examples, or all the others. Every trial and rank gets the same split."""
    if not is_indexed(loader) or loader.batch_size is None or type(loader.sampler) not in _SAMPLERS:
        raise SetupError(
            "folds needs one DataLoader for training, with a map-style dataset, a batch_size and one of "
            "torch's own samplers. Leave folds out to score on the validation set."
        )
    is_subset = isinstance(loader.sampler, SubsetRandomSampler)
    pool = sorted({int(i) for i in loader.sampler.indices}) if is_subset else range(len(loader.dataset))
    if len(pool) < folds:
        raise SetupError(f"{len(pool)} training examples cannot make {folds} folds. Ask for fewer.")
    rows = list(KFold(folds, shuffle=True, random_state=0).split(pool))[fold][held_out]
    source = changed(loader, drop_last=False) if held_out else loader
    return with_examples(source, [pool[row] for row in rows], held_out=held_out)


def _hook(owner: Any, fold: int, folds: int, held_out: bool) -> Any:
    return part_of(type(owner).train_dataloader(owner), fold, folds, held_out=held_out)


@contextmanager
def folded(owner: Any, fold: int, folds: int) -> Iterator[None]:
    """Make the hooks of a data module, or of a model, give a fold's loaders."""
    hook = partial(_hook, owner, fold, folds)
    with internals.overridden(
        owner, train_dataloader=partial(hook, False), val_dataloader=partial(hook, True)
    ):
        yield
