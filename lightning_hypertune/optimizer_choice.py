"""The command line's `optimizer=`: another optimizer for an unedited model, its groups and its schedule."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import lightning as L
from hydra.utils import get_object
from torch.optim import Optimizer

from .callbacks import internals
from .callbacks.controller_file import ControllerFile
from .callbacks.optimizer_support import add_support
from .callbacks.recording import warn
from .configuration import ConfigError, build
from .knobs.decay import decay_style
from .optim.followed_schedule import FollowedSchedule, peak_rates, scheduled_peaks
from .optim.kinds import averages
from .signatures import signature

# Options that say how the model's own set-up carries over. The rest go to the optimizer.
_SWITCHES = ("schedule", "group_rates", "frozen")
_OWN = (*_SWITCHES, "controller", "file")


def choose_optimizer(model: L.LightningModule, options: Mapping[str, Any]) -> None:
    """Make `model` train with the optimizer that `options` describe."""
    if options["_target_"] is None:
        return
    for name in _SWITCHES:
        if not isinstance(options.get(name, True), bool):
            raise ConfigError(f"optimizer.{name} must be true or false, not {options[name]!r}.")
    # A partial, unlike a closure, is pickled with the model for spawned ranks.
    vars(model)["configure_optimizers"] = partial(_configure, model, dict(options))


def _configure(model: L.LightningModule, options: dict[str, Any]) -> Any:
    configured = type(model).configure_optimizers(model)
    if configured is None:
        raise ConfigError(
            "The model's configure_optimizers gives no optimizer to replace. Use optimizer=own."
        )
    own, schedulers, monitor = internals.parse_optimizers(configured)
    arguments = {}
    if "controller" in options:
        if len(own) > 1:
            raise ConfigError(
                f"A controller steers one optimizer, and the model has {len(own)}. Use optimizer=own."
            )
        file = ControllerFile(options.get("file"), options.get("frozen", False))
        arguments["controller"] = file.open(
            model.trainer, partial(build, "controller", options["controller"])
        )
    chosen = [_replacement(model, optimizer, options, arguments) for optimizer in own]
    if any(map(averages, chosen)):
        add_support(model.trainer)

    epochs = model.trainer.max_epochs or 0

    def followed(scheduler: Any) -> dict[str, Any]:
        config = dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}
        inner = config["scheduler"]
        if model.automatic_optimization and internals.is_a(inner, "ReduceLROnPlateau"):
            config = {"reduce_on_plateau": True, "monitor": monitor} | config
        optimizer = chosen[own.index(inner.optimizer)]
        # A module that steps its scheduler by hand may do so on every batch.
        each_step = config.get("interval") == "step" or not model.automatic_optimization
        steps = model.trainer.estimated_stepping_batches if each_step else epochs
        peaks = scheduled_peaks(inner, steps if steps > 0 else math.inf, model)
        follow = options.get("schedule", True)
        return config | {"scheduler": FollowedSchedule(optimizer, inner, peaks if follow else None)}

    return chosen, [followed(scheduler) for scheduler in schedulers]


def _replacement(
    model: L.LightningModule, own: Optimizer, options: Mapping[str, Any], arguments: Mapping[str, Any]
) -> Optimizer:
    passed = {name: value for name, value in options.items() if name not in _OWN and value is not None}
    if _wraps(options["_target_"]):
        if unused := [name for name in _SWITCHES if name in options]:
            raise ConfigError(f"optimizer.{unused[0]} does not apply: this optimizer wraps the model's own.")
        return build("optimizer", passed, base_optimizer=own)
    if internals.defines(model, "optimizer_step"):
        warn(
            model.trainer,
            "The model has its own optimizer_step. A rate that it writes there replaces optimizer.lr, "
            "which is 1 for an optimizer that needs no rate. Use a scheduler, or optimizer=mechanic.",
        )
    make = partial(build, "optimizer", passed, **arguments)
    # This one only shows the defaults that the groups follow from.
    sample = make(params=own.param_groups[0]["params"])
    peaks = peak_rates(own)
    keep_ratios = options.get("group_rates", True) and max(peaks) > 0
    groups = []
    for group, peak, decay in zip(own.param_groups, peaks, _decays(model, own, sample, passed), strict=True):
        rate = sample.defaults["lr"] * (peak / max(peaks) if keep_ratios else 1.0)
        groups.append({"params": list(group["params"]), "lr": rate})
        if "weight_decay" in sample.defaults:
            groups[-1]["weight_decay"] = decay
    return make(params=groups)


def _wraps(target: str) -> bool:
    try:
        return "base_optimizer" in signature(get_object(target)).parameters
    except ImportError, TypeError, ValueError:  # `build` reports it.
        return False


def _decays(
    model: L.LightningModule, own: Optimizer, new: Optimizer, options: Mapping[str, Any]
) -> list[float]:
    """The decay of each group. A group that the model spares stays spared."""
    decays = [float(group.get("weight_decay", 0.0)) for group in own.param_groups]
    if "weight_decay" in options:
        return [options["weight_decay"] if decay or not any(decays) else 0.0 for decay in decays]
    # AdamW's usual 0.01 would be a crushing L2 penalty, and an L2 penalty of 1e-4 is nothing to AdamW.
    if not any(decays) or (decay_style(own) == "decoupled") == (decay_style(new) == "decoupled"):
        return decays
    warn(
        model.trainer,
        f"The model's weight decay of {max(decays):g} is left out, since it means something else to "
        f"{type(new).__name__} than to {type(own).__name__}. Set optimizer.weight_decay, or tune it.",
    )
    return [0.0] * len(decays)
