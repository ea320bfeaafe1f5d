"""What we keep in an Optuna study, and the rules for opening one again.

The study's attribute `hypertune` holds the format version and the objective. Other attributes of ours begin
with `hypertune/`. A trial has `worker` from its start, and `outcome` or `error` from its end.
"""

import json
import os
import socket
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from ..errors import SetupError, refuse
from .database import Database
from .options import Options
from .space import Space

FORMAT = 1
_KEY = "hypertune"
_SCORED = (TrialState.COMPLETE, TrialState.PRUNED)
_REMEDY = "change it back, or use a new folder and, in a shared storage, a new name"


class Records:
    """A study that was made for this objective. Open it under the database's lock.

    Attributes:
        group: The study's name, made unique.
    """

    def __init__(self, database: Database, space: Space, options: Options) -> None:
        self.database, self._options = database, options
        self.study = self._open()
        if self.recall("gave_up") and not self.trials(*_SCORED, TrialState.RUNNING):
            # It holds only the failures of a fault, which would use up the budget of the mended run.
            group = self.study.user_attrs[_KEY]["group"]
            optuna.delete_study(study_name=options.name, storage=database.storage)
            self.study = self._open()
        else:
            group = f"{options.name}-{uuid.uuid4().hex[:8]}"
        given = {"monitor": options.monitor, "direction": options.goal, "folds": options.folds}
        objective = json.loads(json.dumps(dict(options.context) | given, default=str))
        header = self.study.user_attrs.get(_KEY)
        if header is None and not self.trials():
            objective_as_stored = objective | {"direction": self.study.direction.name.lower()}
            header = {"format": FORMAT, "group": group, "objective": objective_as_stored}
            self.study.set_user_attr(_KEY, header)
        subject = f"The study {options.name!r} in {database.url} cannot be resumed"
        if header is None:
            raise SetupError(f"{subject}: another program made it. Give the search another name.")
        if header["format"] != FORMAT:
            raise SetupError(
                f"{subject}: it has format {header['format']}, and this version reads format {FORMAT}. "
                "Upgrade lightning-hypertune, or give the search another name."
            )
        refuse(
            f"{subject}, since the scores would not be comparable", _changes(header["objective"], objective)
        )
        refuse(subject, self._clashes(space))
        self.group: str = header["group"]

    def _open(self) -> optuna.Study:
        return optuna.create_study(
            storage=self.database.storage,
            study_name=self._options.name,
            direction="minimize" if self._options.goal == "minimize" else "maximize",
            pruner=optuna.pruners.NopPruner(),
            load_if_exists=True,
        )

    def _clashes(self, space: Space) -> list[str]:
        """Optuna lets the ends of a range move, and nothing else."""
        problems = []
        for name, old in {n: d for trial in self.trials() for n, d in trial.distributions.items()}.items():
            if name in space.parameters:
                try:
                    check_distribution_compatibility(old, space.parameters[name].distribution())
                except ValueError:
                    problems.append(f"{name} was {old}, and only the ends of a range may change; {_REMEDY}")
        return problems

    def recall(self, key: str) -> Any:
        return self.study.user_attrs.get(f"{_KEY}/{key}")

    def remember(self, key: str, value: Any) -> None:
        self.study.set_user_attr(f"{_KEY}/{key}", value)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def counted(self) -> list[FrozenTrial]:
        """The trials that use up the budget: all but those that wait, and those that were interrupted."""
        return [
            trial
            for trial in self.trials(*_SCORED, TrialState.RUNNING, TrialState.FAIL)
            if trial.state != TrialState.FAIL or "error" in trial.user_attrs
        ]

    def best(self) -> FrozenTrial | None:
        """Of equal scores the first to finish wins, since only that one is sure to have a checkpoint."""
        sign = 1 if self._options.goal == "minimize" else -1
        complete = self.trials(TrialState.COMPLETE)
        return min(complete, key=lambda t: (sign * t.values[0], t.datetime_complete), default=None)

    def recover(self) -> None:
        """Under the lock: queue again the trials of workers that died.

        A dead process on this machine is noticed at once, and any other when its heartbeat is overdue.
        """
        optuna.storages.fail_stale_trials(self.study)
        storage = self.database.storage
        for trial in self.trials(TrialState.RUNNING):
            # A worker signs its trial before it lets go of the lock.
            worker = trial.user_attrs.get("worker")
            if _has_died(worker) if worker else self.database.has_lock:
                study_id = storage.get_study_id_from_name(self._options.name)
                trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                with suppress(UpdateFinishedTrialError):
                    storage.set_trial_state_values(trial_id, TrialState.FAIL)
                    self.retry(trial)

    def retry(self, trial: FrozenTrial) -> None:
        self.database.retry(self.study, trial)

    def claim(self, folder: Path) -> None:
        """Trial folders are named by number, so a second study would write over them."""
        marker = folder / "trials" / "study.txt"
        if marker.exists() and (owner := marker.read_text(encoding="utf-8").strip()) != self.group:
            raise SetupError(f"{folder} holds the trials of another study, {owner}. Choose another folder.")
        if not marker.exists() and any(marker.parent.glob("*")):
            raise SetupError(f"{marker.parent} holds files that no search made. Choose another folder.")
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_text(self.group + "\n", encoding="utf-8")


def _changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {stored.get(key)!r} and is now {given.get(key)!r}; {_REMEDY}"
        for key in {**stored, **given}
        if stored.get(key) != given.get(key)
    ]


def this_worker() -> dict[str, Any]:
    """Containers and machines can share a host name, but not a boot and a namespace of process ids."""
    machine = None
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        machine = f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return {"host": socket.gethostname(), "machine": machine, "pid": os.getpid()}


def _has_died(worker: Mapping[str, Any]) -> bool:
    if os.name != "posix" or worker != this_worker() | {"pid": worker["pid"]}:
        return False
    try:
        os.kill(worker["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
