"""The response's algebra, its perturbations and the exact linearisation."""

import lightning as L
import pytest
import small
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_hypertune import STNCallback
from lightning_hypertune.callbacks.round import Round
from lightning_hypertune.stn.hyper_weight import HyperWeight
from lightning_hypertune.stn.perturbation import Perturbation, balanced_signs
from lightning_hypertune.stn.response import Response

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)


@quick
@given(st.lists(st.integers(1, 4), max_size=4), st.integers(0, 1), st.integers(1, 3))
def test_the_hypergradient_is_the_slope_of_the_shift(shape, axis, stride):
    torch.manual_seed(0)
    weight, gradient = torch.randn(2, *shape, dtype=torch.float64)
    axis, stride = (axis, stride) if len(shape) > 1 else (0, 1)
    layer = HyperWeight(weight, axis, torch.tensor([[1.0, 0], [1, 0], [0, 1]]), stride, averaged=False)
    layer.gates.normal_(), layer.directions.normal_()

    slopes = []
    for offset in torch.eye(3):
        shifted = weight.clone()
        layer.add_shift(layer.part(shifted), offset)
        slopes.append(((shifted - weight) * gradient).sum())
    torch.testing.assert_close(layer.hypergradient(layer.part(gradient)), torch.stack(slopes))


@quick
@given(st.integers(1, 40), st.integers(0, 2**61), st.integers(0, 5))
def test_signs_are_balanced_and_orthogonal_over_a_cycle(count, seed, cycle):
    size = 1 << count.bit_length()
    signs = torch.stack([balanced_signs(count, seed, cycle * size + place) for place in range(size)])
    assert signs.sum(0).eq(0).all() and torch.equal(signs.T @ signs, size * torch.eye(count).double())


def test_a_learned_scale_balances_curvature_against_the_entropy_bonus():
    """For the loss c e^2 / 2 and bonus 0.001 log(scale), the best scale is sqrt(0.001 / c)."""
    curvature, perturbation = torch.tensor([0.025, 0.4]), Perturbation([0, 0], 0, learned=True)
    scales = []
    for number in range(3000):
        offset = perturbation.draw(number)
        perturbation.learn(offset, curvature * offset)
        scales.append(perturbation.scale)
    assert torch.stack(scales[1000:]).mean(0).tolist() == pytest.approx([0.2, 0.05], rel=0.15)


def test_the_response_of_a_large_model_is_smaller_than_its_weights():
    model = nn.Sequential(*(nn.Linear(4096, 4096, device="meta") for _ in range(6)))
    layers = Response(model, ["dropout", "weight_decay", "label_smoothing"], averaged=True).layers.values()
    held = sum(
        getattr(layer, key).numel() for layer in layers for key in ("directions", "means", "power", "gates")
    )
    assert held < 0.51 * sum(parameter.numel() for parameter in model.parameters())


def test_the_exact_linearisation_is_of_the_output_and_not_of_the_loss():

    net = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))
    tuner, results = STNCallback("label_smoothing", paper=True), []

    class Compare(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            base = {name: p.detach() for name, p in net.named_parameters()}
            shift = {name: torch.randn_like(p).requires_grad_() for name, p in base.items()}
            output, slope = torch.func.jvp(
                lambda w: torch.func.functional_call(net, w, batch[0]), (base,), (shift,)
            )
            nn.functional.cross_entropy(output + slope, batch[1], label_smoothing=0.05).backward()

            weights = {f"net.{name}": (base[name] + shift[name]).detach().requires_grad_() for name in base}
            sources = tuner._loop._sources
            with sources.passes.session():
                Round(sources, tuner._panel, batch, batch_idx, 0).train_linearised([0.5], weights)
            results.extend([tensor.grad for tensor in group.values()] for group in (weights, shift))

    small.fit(tuner, Compare(), model=lambda: small.Net(net), max_steps=1, precision="64-true")
    torch.testing.assert_close(*results)
