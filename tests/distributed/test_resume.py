"""Checkpoints of runs on several ranks, and of runs that were killed."""

import os
import signal

import lightning as L
import pytest
import small
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from parallel import Net, assert_equal, fit, weights, whole
from processes import on_ranks
from torch.utils.data import DataLoader

from lightning_hypertune import STNCallback
from lightning_hypertune.callbacks.internals import planned_steps


def outcome(strategy, *callbacks, noise=True, **options):
    tuner = STNCallback("auto" if noise else ["weight_decay", "label_smoothing"], every=3)
    # The tuner's own seed comes from the checkpoint.
    seed = 1 if "ckpt_path" in options else 0
    trainer = fit(strategy, tuner, *callbacks, model=lambda: Net(0.2 * noise), seed=seed, **options)
    return {
        "weights": weights(trainer),
        "schedule": [tuner.schedule.at(step) for step in range(21)],
        "estimator": whole(tuner.state_dict()["loop"]["estimator"]),
    }


def stop_and_resume(strategy, folder):
    unbroken = outcome(strategy, folder=folder)
    assert_equal(outcome(strategy, ckpt_path=folder / "epoch=2.ckpt"), unbroken)
    return unbroken


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "shards"])
def test_a_resumed_run_equals_the_unbroken_one(strategy, tmp_path):
    unbroken, _ = on_ranks(2, stop_and_resume, strategy, tmp_path)
    path = tmp_path / "epoch=4.ckpt"
    stored = torch.load(path / "meta.pt" if strategy == "shards" else path, weights_only=True)
    estimator = stored["callbacks"]["STNCallback"]["loop"]["estimator"]
    assert type(estimator["response"]["net.3.weight"]["directions"]) is torch.Tensor
    assert_equal(estimator, unbroken["estimator"])


def without_noise(strategy, options):
    return outcome(strategy, noise=False, **options)


def test_a_run_moves_between_numbers_of_ranks_and_strategies(tmp_path):
    """The joined batches stay the same, so each leg must continue the run on one device."""
    unbroken = without_noise("auto", {"folder": tmp_path / "0"})
    for leg, (count, strategy) in enumerate([(2, "fsdp"), (1, "auto"), (2, "ddp")], start=1):
        options = {"ckpt_path": tmp_path / f"{leg - 1}/epoch={leg}.ckpt", "folder": tmp_path / str(leg)}
        resumed = on_ranks(count, without_noise, strategy, options)[0]
        torch.testing.assert_close(resumed, unbroken, rtol=1e-3, atol=1e-5)


def test_the_planned_end_follows_a_change_in_the_length_of_an_epoch(tmp_path):
    def plans(size, **options):
        seen = set()
        note = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda trainer, *_: seen.add(planned_steps(trainer))
        )
        data = DataLoader(small.dataset(0), size), small.loaders()[1]
        return fit("auto", note, data=data, accumulate_grad_batches=2, **options).global_step, seen

    assert plans(16, folder=tmp_path) == (10, {10})
    assert plans(8, ckpt_path=tmp_path / "epoch=1.ckpt") == (16, {16})


class Kill(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 14:
            os.kill(os.getpid(), signal.SIGKILL)


def get_killed(folder):
    outcome("auto", ModelCheckpoint(folder, "last"), Kill(), enable_checkpointing=True)


def test_after_kill_9_the_last_checkpoint_resumes_with_its_whole_schedule(tmp_path):
    on_ranks(1, get_killed, tmp_path, exit_code=-signal.SIGKILL)
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 12
    assert_equal(outcome("auto", ckpt_path=tmp_path / "last.ckpt"), outcome("auto"))
