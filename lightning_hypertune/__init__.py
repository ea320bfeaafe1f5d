"""Tune dropout, weight decay and augmentation in one Lightning run."""

from .callbacks.implicit import ImplicitCallback
from .callbacks.learning_rate import LearningRateCallback
from .callbacks.optimizer_support import OptimizerSupport
from .callbacks.replay import ScheduleReplay
from .callbacks.stn import STNCallback
from .errors import SetupError
from .fsdp import FSDP2Strategy
from .knobs.augment import Augment
from .knobs.knob import Knob
from .knobs.tensor_knob import TensorKnob
from .report.schedule import Schedule

__all__ = [
    "Augment",
    "FSDP2Strategy",
    "ImplicitCallback",
    "Knob",
    "LearningRateCallback",
    "OptimizerSupport",
    "STNCallback",
    "Schedule",
    "ScheduleReplay",
    "SetupError",
    "TensorKnob",
]
