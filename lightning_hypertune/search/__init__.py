"""Optuna studies, importance, screening and pretraining."""

from .anova import Importance, importance
from .edges import Edge
from .fitting import Fit, Params
from .loop import search
from .options import Options, SearchError
from .pretraining import Pretraining, pretrain
from .result import SearchResult
from .screening import Screening, screen
from .space import Choice, Float, Int

__all__ = [
    "Choice",
    "Edge",
    "Fit",
    "Float",
    "Importance",
    "Int",
    "Options",
    "Params",
    "Pretraining",
    "Screening",
    "SearchError",
    "SearchResult",
    "importance",
    "pretrain",
    "screen",
    "search",
]
