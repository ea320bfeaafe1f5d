"""With `lr=0.0` every side pass runs, and the user's run must not differ by one bit."""

import csv
import random
import subprocess
import sys
import zlib
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import zoo
from torchmetrics import Metric

from lightning_hypertune import ImplicitCallback, STNCallback


def flatten(value, path=""):
    """Yield a comparable copy of each piece of data in a nested value, with its path."""
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        yield path, (value.dtype, tuple(value.shape), zlib.crc32(raw))
    elif isinstance(value, np.ndarray | np.generic):
        yield path, value.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        yield f"{path}/len", len(value)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(item, f"{path}/{key}")
    elif isinstance(value, zoo.Meter | zoo.Utterances):
        yield from flatten(vars(value), path)
    elif isinstance(value, int | float | str | torch.dtype | type | None):
        yield path, repr(value)


def random_state():
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy": np.random.get_state(),
        "python": hash(random.getstate()[1]),
    }


def users(metrics):
    return {name: value for name, value in metrics.items() if not name.startswith("hypertune")}


def recorder(package, record):
    class Recorder(package.Callback):
        batches = 0

        def on_train_batch_start(self, trainer, module, batch, *_):
            self.batches += 1
            metrics = {n: m.metric_state for n, m in module.named_modules() if isinstance(m, Metric)}
            state = {
                "batch": batch,
                "random": random_state(),
                "metrics": metrics,
                "step": trainer.global_step,
            }
            record.update(flatten(state, f"before batch {self.batches}"))

        on_validation_batch_start = on_train_batch_start

    return Recorder()


def observe(case, feature, tuners, folder, **options):
    """Fit in `folder`, and return everything that the user could see of the run."""
    record = {}
    folder.mkdir()
    with chdir(folder):
        trainer, model, data = zoo.prepare(
            case, lambda package: [*tuners, recorder(package, record)], feature, **options
        )
        trainer.fit(model, **data)
        logs = [path.read_text().splitlines() for path in Path().rglob("metrics.csv")]
    rows = [
        users({k: cell for k, cell in row.items() if cell}) for log in logs for row in csv.DictReader(log)
    ]
    layers = dict(model.named_modules())
    final = {
        "global_step": trainer.global_step,
        "random": random_state(),
        "weights": model.state_dict(),
        "buffers": dict(model.named_buffers()),
        "gradients": {name: (p.requires_grad, p.grad) for name, p in model.named_parameters()},
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "classes": {name: type(layer) for name, layer in layers.items()},
        "attributes": {
            name: {key: value for key, value in vars(layer).items() if not key.startswith("_")}
            for name, layer in layers.items()
        },
        "log": [row for row in rows if row.keys() - {"step", "epoch"}],
        "callback_metrics": users(trainer.callback_metrics),
        "checkpoints": sorted(path.name for path in folder.rglob("*.ckpt")),
    }
    return record | dict(flatten(final, "at the end"))


def differences(plain, other):
    return [
        f"{path}: {plain.get(path, 'absent')} became {other.get(path, 'absent')}"
        for path in plain | other
        if plain.get(path) != other.get(path)
    ]


def assert_intact(case, feature, folder, tuner=None, **options):
    tuner = tuner or STNCallback(lr=0.0, every=2, **feature.tuner)
    plain = observe(case, feature, [], folder / "plain", **options)
    changed = differences(plain, observe(case, feature, [tuner], folder / "tuned", **options))
    assert not changed, "\n".join([f"{len(changed)} differences, starting with:", *changed[:8]])
    assert tuner.rounds > 0
    assert tuner.skipped_rounds == 0


@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_real_module_trains_as_it_would_alone(name, tmp_path):
    assert_intact(zoo.ZOO[name], zoo.Feature(), tmp_path, max_epochs=2 if name.startswith("demo") else 3)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_real_module_trains_on_a_gpu_as_it_would_alone(name, precision, tmp_path, repeatable):
    options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 2}
    assert_intact(zoo.ZOO[name], zoo.Feature(), tmp_path, **options)


@pytest.mark.parametrize("name", zoo.FEATURES)
def test_a_trainer_feature_works_as_it_would_alone(name, tmp_path):
    assert_intact(zoo.ZOO["tutorial"], zoo.FEATURES[name], tmp_path)


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name != "checkpointed"])
def test_implicit_differentiation_leaves_a_real_module_alone(name, tmp_path):
    method = ("cg", "neumann", "unrolled")[list(zoo.ZOO).index(name) % 3]
    tuner = ImplicitCallback(method=method, steps=2, lr=0.0, every=4)
    assert_intact(zoo.ZOO[name], zoo.Feature(), tmp_path, tuner, max_steps=6)


@pytest.mark.parametrize("name", zoo.FEATURES)
def test_implicit_differentiation_leaves_a_trainer_feature_alone(name, tmp_path):
    tuner = ImplicitCallback(steps=2, lr=0.0, every=4, **zoo.FEATURES[name].tuner)
    assert_intact(zoo.ZOO["tutorial"], zoo.FEATURES[name], tmp_path, tuner, max_epochs=1)


@pytest.mark.parametrize(
    ("meddle", "place"),
    [
        (lambda module: torch.rand(1), "random/torch"),
        (lambda module: np.random.rand(), "random/numpy"),
        (lambda module: random.random(), "random/python"),
        (lambda module: module.train_loss.update(1.0), "metrics/train_loss"),
        (lambda module: module.features[1].num_batches_tracked.add_(1), "buffers/features.1"),
        (lambda module: module.log("stray", 1.0), "/log/"),
    ],
)
def test_the_comparison_notices_meddling(meddle, place, tmp_path):
    meddler = L.callbacks.LambdaCallback(on_train_batch_end=lambda trainer, module, *_: meddle(module))
    plain, meddled = (
        observe(zoo.ZOO["template"], None, callbacks, tmp_path / str(len(callbacks)), max_steps=2)
        for callbacks in ([], [meddler])
    )
    assert any(place in line for line in differences(plain, meddled))


LOAD_WITHOUT_THE_PACKAGE = """
import sys
sys.modules["lightning_hypertune"] = None  # Importing it now raises.
sys.path.insert(0, sys.argv[1])
import torch, zoo
model = zoo.Tutorial.load_from_checkpoint("middle.ckpt", strict=True, weights_only=True).eval()
inputs, expected = torch.load("predictions.pt", weights_only=True)
assert torch.equal(model(inputs), expected)
"""


def test_a_mid_run_checkpoint_loads_where_this_package_is_missing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuner = STNCallback(every=2, augment="image")

    def save(trainer, module, *_):
        if trainer.global_step == 40:
            assert tuner.rounds > 0
            trainer.save_checkpoint("middle.ckpt")
            inputs = torch.randn(4, 1, 8, 8)
            torch.save((inputs, module.eval()(inputs).detach()), "predictions.pt")
            module.train()

    saver = L.callbacks.LambdaCallback(on_train_batch_end=save)
    trainer, model, data = zoo.prepare(zoo.ZOO["tutorial"], lambda _: [tuner, saver])
    trainer.fit(model, **data)

    command = [sys.executable, "-c", LOAD_WITHOUT_THE_PACKAGE, str(Path(zoo.__file__).parent)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
