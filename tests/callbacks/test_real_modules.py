"""With no arguments, the callback finds the knobs of modules that were not written for it, and moves them."""

import math

import pytest
import zoo
from torch import nn

from lightning_hypertune import STNCallback
from lightning_hypertune.knobs.augment import IMAGE


@pytest.fixture(autouse=True)
def work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tune(case, feature, **options):
    tuner = STNCallback(**feature.tuner)
    trainer, model, data = zoo.prepare(case, lambda _: [tuner], feature, **options)
    trainer.fit(model, **data)
    assert trainer.global_step >= 40
    return tuner, trainer


def moved(tuner):
    return {name for name, column in tuner.schedule.columns.items() if len(set(column)) > 1}


def assert_tuned(tuner, trainer, knobs):
    assert set(tuner.values) == set(tuner.schedule.names) == knobs, f"skipped: {tuner.skipped}"
    assert tuner.rounds > 0 and tuner.skipped_rounds == 0
    assert all(type(value) is float and math.isfinite(value) for value in tuner.values.values())
    assert tuner.schedule.steps[-1] == trainer.global_step
    assert tuner.schedule.at(trainer.global_step) == tuner.values
    # A knob that starts at 0 may rightly be held against that bound for all of a short run.
    assert moved(tuner) >= {name for name, start in tuner.schedule.at(0).items() if start > 0}
    assert set(trainer.logger.experiment.metrics_keys) >= {f"hypertune/{name}" for name in knobs}

    for path, layer in trainer.lightning_module.named_modules():
        if f"dropout/{path}" in knobs:
            rate = layer.dropout if isinstance(layer, nn.RNNBase | nn.MultiheadAttention) else layer.p
            assert rate == tuner.values[f"dropout/{path}"]
    decays = {group["weight_decay"] for group in trainer.optimizers[0].param_groups}
    assert decays | {0} == {0} | {value for name, value in tuner.values.items() if "weight_decay" in name}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_real_module_has_its_knobs_found_and_moved(name):
    assert_tuned(*tune(zoo.ZOO[name], zoo.Feature()), zoo.ZOO[name].knobs)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_real_module_is_tuned_on_a_gpu(name, precision):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision}
    assert_tuned(*tune(zoo.ZOO[name], zoo.Feature(), **options), zoo.ZOO[name].knobs)


@pytest.mark.parametrize("name", zoo.FEATURES)
def test_knobs_move_under_a_trainer_feature(name):
    case = zoo.ZOO["tutorial"]
    tuner, trainer = tune(case, zoo.FEATURES[name], **({"max_steps": 40} if name == "max_steps" else {}))
    added = {f"augment/{op}" for op in IMAGE} if name == "augment" else set()
    assert_tuned(tuner, trainer, case.knobs | added)


def test_knobs_that_start_at_zero_rise_when_the_model_overfits():
    tuner, _ = tune(zoo.ZOO["tutorial"], zoo.FEATURES["augment"], max_epochs=20)
    off = {name for name, start in tuner.schedule.at(0).items() if start == 0}
    assert off == {"weight_decay", "label_smoothing", *(f"augment/{op}" for op in IMAGE)}
    assert moved(tuner) >= off


def test_a_no_decay_group_is_reported_and_stays_at_zero():
    tuner, trainer = tune(zoo.ZOO["patch_transformer"], zoo.Feature())
    assert "no-decay" in tuner.skipped["weight_decay/1"]
    assert trainer.optimizers[0].param_groups[1]["weight_decay"] == 0
