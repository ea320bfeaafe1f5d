"""What kind an optimizer is. Classes of other packages are recognised by name, so none is imported."""

import re

from torch.optim import Optimizer

_OWN_RATE = re.compile(r"Prodigy|DAdapt|Mechanic|COCOB|SAMUEL|^(L|A)?DoW?G$|GPC$")


def sets_its_own_rate(optimizer: Optimizer) -> bool:
    """Whether the optimizer finds its step size itself, so that a tuner of `lr` would work against it."""
    return any(_OWN_RATE.search(kind.__name__) for kind in type(optimizer).__mro__)


def averages(optimizer: Optimizer) -> bool:
    """Whether the optimizer trains one set of weights, and shows a better one after `eval()`."""
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))
