"""The command line's `optimizer=`: another optimizer for an unedited model."""

from collections.abc import Mapping
from typing import Any

import lightning as L

from .configuration import build


def choose_optimizer(model: L.LightningModule, options: Mapping[str, Any]) -> None:
    if options["_target_"] is not None:
        vars(model)["configure_optimizers"] = lambda: build("optimizer", options, params=model.parameters())
