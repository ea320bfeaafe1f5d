"""Ranking architectures by a linear head on frozen random features (Saxe et al., 2011)."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..errors import SetupError
from .features import first_examples, inputs_of, linear_layer

# Ridge penalties, as multiples of the mean eigenvalue of the Gram matrix.
_PENALTIES = (0.01, 0.1, 1.0, 10.0)


@dataclass(frozen=True)
class Screening[Candidate]:
    """`draws[i]` has a validation score for each draw of candidate i: accuracy, or R² for real targets.

    A candidate that raised scores minus infinity, and `errors[i]` says why.
    """

    candidates: list[Candidate]
    draws: list[list[float]]
    errors: dict[int, str]

    @property
    def scores(self) -> list[float]:
        return [fmean(scores) for scores in self.draws]

    def best(self, count: int) -> list[Candidate]:
        """The best few, in order. If they are settings, this is a `queue` for `search`."""
        ranked = sorted(zip(self.scores, self.candidates, strict=True), key=lambda pair: -pair[0])
        return [candidate for score, candidate in ranked[:count] if score > -torch.inf]


def screen[Candidate](
    model: Callable[[Candidate], nn.Module],
    candidates: Sequence[Candidate],
    train: Iterable[Any],
    val: Iterable[Any],
    *,
    head: str | None = None,
    draws: int = 5,
    examples: int = 4096,
    seed: int = 0,
) -> Screening[Candidate]:
    """Score each `model(candidate)` without training it.

    The features are what reaches the `nn.Linear` named `head`, by default the model's last. A ridge
    regression on them, solved exactly, takes the place of that layer and all after it. For n examples of d
    features a draw costs a forward pass and O(n d min(n, d)).

    Args:
        train, val: Batches of `(*inputs, target)`. Integer targets are classes.
        draws: How many random initialisations to average over.
        examples: How many to take from each of `train` and `val`.
    """
    if not candidates or draws < 1 or examples < 2:
        raise SetupError("screen needs a candidate, a draw and two examples at the least.")
    with isolate_rng():
        torch.manual_seed(seed)
        parts = first_examples(train, examples), first_examples(val, examples)
        if len(parts[0][0]) < 2:
            raise SetupError("screen needs batches of (*inputs, target), and these have no target.")
        targets = [torch.cat([batch[-1] for batch in part]) for part in parts]
        scores: list[list[float]] = [[] for _ in candidates]
        errors: dict[int, str] = {}
        for index, candidate in enumerate(candidates):
            try:
                for draw in range(draws):
                    torch.manual_seed(seed + draw)
                    network = model(candidate)
                    layer = linear_layer(network, head or _last_linear(network))
                    features = [inputs_of(layer, network, part) for part in parts]
                    scores[index].append(_ridge_score(features, targets))
            except Exception as error:
                scores[index], errors[index] = [-torch.inf], f"{type(error).__name__}: {error}"
                if len(errors) == len(candidates):
                    raise
    for reason in list(errors.values())[:1]:
        warnings.warn(
            f"{len(errors)} candidates could not be screened. The first gave {reason}", stacklevel=2
        )
    return Screening(list(candidates), scores, errors)


def _last_linear(network: nn.Module) -> str:
    paths = [path for path, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    return paths[-1] if paths else "the head"


def _ridge_score(features: Sequence[Tensor], targets: Sequence[Tensor]) -> float:
    """The validation score of ridge regression on the targets, or on one-hot classes, at its best penalty."""
    train, val = (part.float() for part in features)
    wanted, truth = (part.to(train.device) for part in targets)
    is_class = not wanted.is_floating_point()
    if wanted.numel() % len(train) or (is_class and wanted.numel() != len(train)):
        raise SetupError(
            f"The head gets {len(train)} rows for targets of shape {tuple(wanted.shape)}. Name another head."
        )
    if is_class:
        # Negative classes mark what the loss ignores.
        wanted, truth = wanted.flatten(), truth.flatten()
        train, val, truth = train[wanted >= 0], val[truth >= 0], truth[truth >= 0]
        wanted = F.one_hot(wanted[wanted >= 0].long())
    wanted = wanted.reshape(len(train), -1).float()
    centre, offset = train.mean(0), wanted.mean(0)
    train, val, wanted = train - centre, val - centre, wanted - offset
    is_wide = train.shape[1] > len(train)
    gram = train @ train.T if is_wide else train.T @ train
    if not gram.isfinite().all():
        return -torch.inf
    right = wanted if is_wide else train.T @ wanted
    ridge = torch.eye(len(gram), device=gram.device) * (gram.diagonal().mean() + 1e-30)
    scores = []
    for penalty in _PENALTIES:
        solution = torch.cholesky_solve(right, torch.linalg.cholesky_ex(gram + penalty * ridge).L)
        predicted = val @ (train.T @ solution if is_wide else solution) + offset
        if is_class:
            scores.append((predicted.argmax(1) == truth).float().mean())
        else:
            truth = truth.reshape(predicted.shape).float()
            scores.append(1 - F.mse_loss(predicted, truth) / truth.var(0, correction=0).mean())
    return torch.stack(scores).nan_to_num(-torch.inf).max().item()
