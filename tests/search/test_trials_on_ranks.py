"""Trials under DDP."""

import torch
from processes import on_ranks
from scripted import Scripted, quietly, scripted

from lightning_hypertune.search import Float, SearchError

X = {"x": Float(0, 9)}
QUEUE = [{"x": x} for x in (4, 6, 2, 3, 1)]


class Uneven(Scripted):
    """The ranks' own scores would rank the trials the other way round from their mean."""

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        score = self.scores[self.current_epoch]
        self.log(
            "own_loss", float([-score, 3 * score][self.global_rank] if self.trainer.world_size > 1 else score)
        )


def pruning(folder, devices, strategy):
    def build(params):
        return scripted(9, *[params["x"]] * 3, model=Uneven)

    options = {"monitor": "own_loss", "first_rung": 2, "queue": QUEUE, "trials": 5}
    result = quietly(build, X, folder, devices=devices, strategy=strategy, **options)
    curves = result.study and [(trial.state.name, trial.intermediate_values) for trial in result.study.trials]
    return curves, result.params, result.test


def test_one_and_two_ranks_prune_the_same_trials(tmp_path):
    alone = pruning(tmp_path / "one", 1, "auto")
    assert [state for state, _ in alone[0]] == ["COMPLETE", "PRUNED", "COMPLETE", "PRUNED", "COMPLETE"]
    leader, follower = on_ranks(2, pruning, tmp_path / "two", 2, "ddp")
    assert leader == alone and follower == (None, *alone[1:])
    assert on_ranks(1, pruning, tmp_path / "forked", 2, "ddp_fork") == [alone]


class Faulty(Scripted):
    def training_step(self, batch, index):
        if self.scores[0] == self.global_rank:
            raise torch.OutOfMemoryError("no room")
        return super().training_step(batch, index)


def faults(folder):
    def build(params):
        if params["x"] == 2 and torch.distributed.get_rank() == 1:
            raise KeyError("data")
        return scripted(params["x"], model=Faulty)

    options = {"devices": 2, "strategy": "ddp", "queue": [{"x": x} for x in range(4)]}
    result = quietly(build, X, folder / "some", trials=4, **options)
    errors = result.study and [trial.user_attrs.get("error") for trial in result.study.trials]
    try:
        quietly(build, X, folder / "all", max_failures=1, **options)
    except SearchError as error:
        return errors, result.test, str(error)


def test_a_fault_on_one_rank_fails_its_trial_and_hangs_nothing(tmp_path):
    (errors, *leader), (_, *follower) = on_ranks(2, faults, tmp_path)
    assert errors == [
        "OutOfMemoryError: no room",
        "RankFault: rank 1 raised OutOfMemoryError: no room",
        "RankFault: rank 1 raised KeyError: 'data'",
        None,
    ]
    assert leader == follower and leader[0] == {"test_loss": 3} and "no room" in leader[1]
