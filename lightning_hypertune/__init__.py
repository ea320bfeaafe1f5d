"""Tune dropout, weight decay and augmentation in one Lightning run."""

from .callbacks.replay import ScheduleReplay
from .callbacks.stn import STNCallback
from .errors import SetupError
from .knobs.augment import Augment
from .knobs.knob import Knob
from .report.schedule import Schedule

__all__ = ["Augment", "Knob", "STNCallback", "Schedule", "ScheduleReplay", "SetupError"]
