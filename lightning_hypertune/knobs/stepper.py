"""The step that knobs take on their hypergradients."""

import math
from collections.abc import Sequence

import numpy as np
from ..stn.response import X


class Stepper:
    def __init__(self, kinds: Sequence[str]) -> None:
        self.same = np.array([[a == b for b in kinds] for a in kinds], dtype=float)
        self.same /= self.same.sum(1, keepdims=True)
        self.power = np.zeros(len(kinds))
        self.count = 0

    def step(self, positions, hypergradient, lr):
        h = np.array(hypergradient)
        if not h.any():
            return list(positions)
        self.count += 1
        h = h + X.get("share", 3) * self.same @ h + X.get("shareall", 0) * h.mean()
        self.power += (h * h - self.power) * max(1 / self.count, X.get("pmix", 0.1))
        p = self.power + X.get("pall", 0) * self.power.mean()
        return np.clip(np.array(positions) - lr * h / (np.sqrt(p) + 1e-30), 0, 1).tolist()

    def state_dict(self): return {}
    def load_state_dict(self, s): pass
