"""Hypergradients from a learned response: STN, centred STN and Delta-STN."""

import torch
from torch import Tensor, nn
from .response import HyperWeight, gate_axes, X


class Estimator:
    def __init__(self, model, panel, method, paper):
        self.model = model
        kinds = [g[0].kind for g in panel.groups]
        mode = X.get("blocks", "kind")
        keys = {"one": [0] * len(kinds), "kind": kinds, "knob": list(range(len(kinds)))}[mode]
        order = list(dict.fromkeys(keys))
        self.member = torch.tensor([[float(k == o) for o in order] for k in keys])
        self.radius = torch.tensor([max(X.get("s", 0.12), g[0].scale.least_radius) for g in panel.groups], dtype=torch.float64)
        self.layers = {}
        self.axes = gate_axes(model)
        self.count = 0

    @torch.no_grad()
    def round(self, objective, positions, gap, generator):
        real = {n: p for n, p in self.model.named_parameters() if p.requires_grad and p.is_floating_point()}
        for n, p in real.items():
            if n not in self.layers:
                self.layers[n] = HyperWeight(p, self.axes.get(id(p), 0), self.member)
        weights = {n: p.detach().clone().requires_grad_() for n, p in real.items()}
        def grads():
            return {n: w.grad for n, w in weights.items() if w.grad is not None}
        if gap:
            objective.validate_on_training_batch(weights)
            torch._foreach_mul_(list(grads().values()), -gap)
        objective.validate(weights)
        h = sum(self.layers[n].hypergradient(g) for n, g in grads().items())
        for w in weights.values():
            w.grad = None
        K = len(positions)
        if X.get("hadamard"):
            N = 1 << max(K - 1, 0).bit_length()
            if self.count % N == 0:
                H = torch.ones(1, 1, dtype=torch.float64)
                while len(H) < N:
                    H = torch.cat([torch.cat([H, H], 1), torch.cat([H, -H], 1)])
                self.design = H[torch.randperm(N, generator=generator)][:, torch.randperm(N, generator=generator)[:K]] * (torch.randint(2, (K,), generator=generator) * 2 - 1)
            e = self.design[self.count % N]
        else:
            e = torch.randint(2, (K,), generator=generator) * 2 - 1
        self.count += 1
        offset = self.radius * e
        centre = torch.tensor(positions, dtype=torch.float64).clamp(self.radius, 1 - self.radius)
        for sign in (-1, 1):
            for n, w in weights.items():
                self.layers[n].shift(real[n], sign * offset, w)
            objective.train((centre + sign * offset).tolist(), weights)
            if sign == -1:
                torch._foreach_neg_(list(grads().values()))
        g = grads()
        if not (h.isfinite().all() and torch.stack(torch._foreach_norm(list(g.values()))).isfinite().all()):
            return None
        for n, d in g.items():
            self.layers[n].learn(real[n], d, offset, X.get("s", 0.12))
        return h.tolist()

    def moved(self, old, new): pass
    def state_dict(self): return {}
    def load_state_dict(self, s): pass
