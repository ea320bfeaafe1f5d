"""Keeps the processes of a run in step, so that a fault on one never leaves the others waiting."""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, distributed

from ..errors import SetupError

# Those that FSDP, SyncBatchNorm, torchmetrics and Lightning's own helpers call.
_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "broadcast_object_list", "all_gather_object"),
    *("all_gather", "all_gather_single", "all_gather_into_tensor"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
)


class RankFault(RuntimeError):
    """Another process failed, or the processes fell out of step."""


class Ranks:
    """Inside `together`, a roll call precedes every collective, whoever makes it.

    A process that raises answers the next roll call with its error. The others then raise too, instead of
    entering a collective that it will never join.
    """

    def __init__(self, trainer: Trainer) -> None:
        # A strategy with other channels, such as XLA's, is refused by each process on its own.
        joined = distributed.is_initialized() and trainer.world_size > 1
        self.rank, self.count = (trainer.global_rank, trainer.world_size) if joined else (0, 1)
        self._device = trainer.strategy.root_device
        self._depth = 0
        # The message of a fault that all processes know of, and the depth of the block that it ends.
        self._fault: tuple[str, int] | None = None

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that ends well on all processes, or raises on all. Blocks can be nested."""
        if self.count == 1:
            yield
            return
        self._depth += 1
        replaced = {name: getattr(distributed, name) for name in _COLLECTIVES if self._depth == 1}
        vars(distributed).update({name: self._announced(name, real) for name, real in replaced.items()})
        try:
            try:
                yield
            except Exception as error:
                if self._fault is None:
                    self._roll_call("an error", error)
                raise
            self._expect("the end of a pass")
        finally:
            vars(distributed).update(replaced)
            if self._fault is not None and self._fault[1] >= self._depth:
                self._fault = None
            self._depth -= 1

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one message."""
        if self.count == 1:
            return
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(self._device)
        distributed.all_reduce(joined)
        parts = joined.div_(self.count).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    def gather(self, value: Any) -> list[Any]:
        """The value of each process, by rank."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def _announced(self, name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        thread = threading.get_ident()

        def announced(*args: Any, **kwargs: Any) -> Any:
            # A GPU's backward pass has a thread of its own. Other threads, as for saving, are not ours.
            if threading.get_ident() == thread or torch._C._current_graph_task_id() != -1:
                sizes = [tensor.numel() for tensor in (*args, *kwargs.values()) if isinstance(tensor, Tensor)]
                self._expect(f"{name} of {sizes[0]} numbers" if sizes else name)
            return collective(*args, **kwargs)

        return announced

    def _expect(self, place: str) -> None:
        if self._fault is None:
            self._roll_call(place)
        if self._fault is not None:
            raise RankFault(self._fault[0])

    def _roll_call(self, place: str, error: Exception | None = None) -> None:
        # These names are not replaced.
        plain = distributed.distributed_c10d
        code = zlib.crc32(f"{place} {self._depth}".encode())
        answer = torch.tensor([code, -code, int(error is not None)], dtype=torch.int64, device=self._device)
        plain.all_reduce(answer, plain.ReduceOp.MAX)
        highest, minus_lowest, failed = answer.tolist()
        if highest == -minus_lowest and not failed:
            return
        reports: list[Any] = [None] * self.count
        cause = "" if error is None else f"{type(error).__name__}: {error}"
        plain.all_gather_object(reports, (place, cause, self._depth))
        places, causes, depths = zip(*reports, strict=True)
        if failed:
            message = next(f"rank {rank} raised {cause}" for rank, cause in enumerate(causes) if cause)
        else:
            other = next(rank for rank, report in enumerate(reports) if report != reports[0])
            message = (
                f"the ranks fell out of step, with rank 0 at {places[0]} and rank {other} at "
                f"{places[other]}; make the steps take the same path on every rank"
            )
        self._fault = message, min(depths)


@contextmanager
def starting(trainer: Trainer) -> Iterator[Ranks]:
    """A part of the set-up. What stops one process in it stops the others with a `SetupError`."""
    ranks = Ranks(trainer)
    try:
        with ranks.together():
            yield ranks
    except RankFault as fault:
        raise SetupError(f"The fit cannot start, since {fault}") from None
