"""The ranks of a trial. Rank 0 holds the study and tells the others what to fit.

Messages go through the process group's key-value store, which outlives a group that a fault has broken.
"""

import copy
import json
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from itertools import count
from typing import Any

import torch
from torch import distributed

from ..callbacks import internals
from ..callbacks.ranks import RankFault
from ..packages import package_of
from .options import SearchError

# How long a rank that has failed waits for the others to notice.
_PATIENCE = timedelta(seconds=120)
_UNUSED_TAG = 0x5EA
_TEAMS = count()


def describe(error: BaseException) -> str:
    if isinstance(error, torch.multiprocessing.ProcessRaisedException):
        # Its text is the traceback in a spawned rank.
        return str(error).strip().rpartition("\n")[2]
    return "".join(traceback.format_exception_only(error)).strip().removeprefix(f"{type(error).__module__}.")


class Team:
    """With one device, or with ranks that each fit spawns for itself, this process is the whole team."""

    def __init__(self, placement: Mapping[str, Any]) -> None:
        package = import_module(package_of(placement.get("strategy")))
        trainer = package.Trainer(logger=False, enable_checkpointing=False, **copy.deepcopy(dict(placement)))
        self.rank, self.count = 0, 1
        if trainer.world_size == 1 or internals.spawns(trainer):
            return
        # The other ranks cannot build a model until they know its setting, so join before the first fit.
        strategy = trainer.strategy
        if strategy.launcher is not None:
            strategy.launcher.launch(lambda: None, trainer=trainer)
        strategy.connect(package.LightningModule())
        strategy.setup_environment()
        self.rank, self.count = trainer.global_rank, trainer.world_size
        world: Any = distributed.group.WORLD
        self._store: Any = distributed.PrefixStore(f"hypertune{next(_TEAMS)}", world.get_group_store())
        self._turns = count()

    def share(self, message: Any = None) -> Any:
        """Return rank 0's message on every rank."""
        if self.count == 1:
            return message
        turn = next(self._turns)
        if self.rank == 0:
            self._store.set(f"{turn}", json.dumps(message))
            # The store may live in this process, which must not end before the others have read it.
            self._store.wait([f"{turn}/{rank}" for rank in range(1, self.count)])
            return message
        message = json.loads(self._store.get(f"{turn}"))
        self._store.set(f"{turn}/{self.rank}", "")
        return message

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block that ends well on all ranks, or raises on all and leaves them a working process group."""
        if self.count == 1:
            yield
            return
        turn = next(self._turns)
        cause, everyone = f"{turn}/cause", [f"{turn}/{rank}" for rank in range(self.count)]
        own: Exception | None = None
        try:
            yield
        except Exception as error:
            own = error
            self._store.compare_set(cause, "", f"rank {self.rank} raised {describe(error)}")
            self._hang_up()
        self._store.set(everyone[self.rank], "")
        try:
            self._store.wait(everyone, _PATIENCE if own else self._store.timeout)
        except RuntimeError:
            self.count = 1
            reason = describe(own) if own else "a rank has stopped"
            raise SearchError(
                f"The ranks lost each other ({reason}). Run the search again to resume."
            ) from own
        if not self._store.check([cause]):
            return
        first = self._store.get(cause).decode()
        backend = distributed.get_backend()
        distributed.destroy_process_group()
        store = distributed.PrefixStore(f"{turn}/group", self._store)
        distributed.init_process_group(backend, store=store, rank=self.rank, world_size=self.count)
        raise own if own and first.endswith(describe(own)) else RankFault(first)

    def _hang_up(self) -> None:
        """Free the ranks that wait in a collective: gloo closes its connections when a receive times out."""
        if distributed.get_backend() == "gloo":
            with suppress(RuntimeError):
                waiting = distributed.irecv(torch.zeros(1), (self.rank + 1) % self.count, tag=_UNUSED_TAG)
                assert waiting is not None
                waiting.wait(timedelta(milliseconds=1))
