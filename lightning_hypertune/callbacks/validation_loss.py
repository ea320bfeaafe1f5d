"""Which of the things that a step returns or logs is the validation loss."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

_THE_LOSS = re.compile(
    r"((val|valid|validation|dev|eval)[\W_]*)?loss([\W_]*(val|valid|step|\d+))?", re.IGNORECASE
)
_A_LOSS = re.compile(r"loss|(^|[\W_])(nll|mse|rmse|mae|ce|bce|xent|cross_entropy)($|[\W_])", re.IGNORECASE)
RETURNED = ""


@dataclass
class StepResult:
    returned: Any = None
    logged: dict[str, Any] = field(default_factory=dict)

    def losses(self) -> dict[str, Tensor]:
        """The scalars that can be differentiated, by name. A bare return value has the name `RETURNED`."""
        returned = self.returned if isinstance(self.returned, Mapping) else {RETURNED: self.returned}
        return {
            name: value
            for name, value in {**returned, **self.logged}.items()
            if isinstance(name, str)
            and isinstance(value, Tensor)
            and value.numel() == 1
            and value.requires_grad
        }


def choose_loss(result: StepResult, minimised: Sequence[str]) -> str | None:
    """The name that clearly stands for the loss, given the metrics that other callbacks minimise."""
    names = list(result.losses())
    # A return value that is also logged is judged by that name: it may be a score, such as a PSNR.
    unnamed = not any(value is result.returned for value in result.logged.values())
    returned = [name for name, value in result.logged.items() if value is result.returned and name in names]
    candidates = (
        [name for name in names if _THE_LOSS.fullmatch(name)][:1],
        [name for name in names if name in minimised][:1],
        [name for name in names if name == RETURNED and unnamed],
        [name for name in returned if _A_LOSS.search(name)][:1],
        [name for name in names if _A_LOSS.search(name)],
    )
    return next((found[0] for found in candidates if len(found) == 1), None)


@dataclass(frozen=True)
class LossSource:
    """How a validation pass calls the module, and what it reads."""

    hook: str = "training_step"
    name: str | None = None
    batch_idx: int = 0
    with_hooks: bool = False

    def __str__(self) -> str:
        if self.hook == "training_step":
            return "training_step in eval mode"
        return f"{self.name!r} of validation_step" if self.name else "what validation_step returns"
