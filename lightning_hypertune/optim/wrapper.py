"""An optimizer that steers another."""

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .base import Checked, Group
from .kinds import averages, sets_its_own_rate


class Wrapper(Checked):
    """Shares its groups and state with `base`, so a scheduler or a tuner can be given the wrapper."""

    def __init__(self, base_optimizer: Optimizer) -> None:
        name = type(base_optimizer).__name__
        if not isinstance(base_optimizer, Optimizer):
            self._refuse(
                [f"it takes an optimizer, such as torch.optim.AdamW(model.parameters()), not a {name}"]
            )
        if sets_its_own_rate(base_optimizer) or averages(base_optimizer) or isinstance(base_optimizer, LBFGS):
            self._refuse([f"{name} cannot be steered; use it alone, or wrap one such as SGD or AdamW"])
        self.base = base_optimizer
        self._refuse(
            list(dict.fromkeys(p for group in self.param_groups for p in self._group_problems(group)))
        )
        # This makes torch's tables of hooks. `Optimizer.__init__` would replace the groups too.
        self.__setstate__({})

    param_groups = property(lambda self: self.base.param_groups)
    state = property(lambda self: self.base.state)
    defaults = property(lambda self: self.base.defaults)

    def add_param_group(self, param_group: Group) -> None:
        self.base.add_param_group(param_group)
        self._check_last_group()

    def _params(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]
