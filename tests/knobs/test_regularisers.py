"""Each knob's maths, against float64 oracles."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_hypertune.knobs import added_dropout, penalties
from lightning_hypertune.knobs.decay import WeightDecay, decay_style
from lightning_hypertune.knobs.dropout import drop
from lightning_hypertune.knobs.functional import FunctionalCalls
from lightning_hypertune.knobs.scale import Scale
from lightning_hypertune.knobs.smoothing import Smoothing

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@quick
@given(
    st.sampled_from([0, 1, 3]),
    st.integers(1, 500),
    st.booleans(),
    st.booleans(),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_a_scale_is_monotone_and_inverts(low, width, log, integer, first, second):
    scale = Scale(low, low + width, log, integer)
    lower, upper = (scale.value(position) for position in sorted((first, second)))
    assert scale.value(0) == low <= lower <= upper <= low + width == scale.value(1)
    assert scale.value(scale.position(lower)) == pytest.approx(lower, abs=1e-9)


@pytest.mark.parametrize("rate", [1e-6, 0.05, 0.5, 0.9])
@pytest.mark.parametrize("rows", [640, 999])
def test_fast_dropout_has_the_right_rate_mean_and_independence(rate, rows):
    output = drop(torch.ones(rows, 401, dtype=torch.float64), rate)
    dropped = (output == 0).flatten().double()
    assert dropped.mean() == pytest.approx(rate, abs=0.003)
    assert output.max() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert (dropped[1:] * dropped[:-1]).mean() == pytest.approx(rate**2, abs=0.003)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_tuned_smoothing_equals_torchs(reduction, compiled):
    logits, weight = torch.randn(6, 4, dtype=torch.float64), torch.rand(4, dtype=torch.float64)
    labels = torch.tensor([0, 3, 7, 1, 7, 2])
    loss = nn.CrossEntropyLoss(weight, ignore_index=7, reduction=reduction, label_smoothing=0.1)
    calls = FunctionalCalls(loss, torch.device("cpu"))
    with calls.active():
        with calls.recording(()):
            loss(logits, labels)
        calls.knobs()[0].set(0.25)
        tuned = (torch.compile(loss, backend="aot_eager") if compiled else loss)(logits, labels)
    expected = F.cross_entropy(
        logits, labels, weight, ignore_index=7, reduction=reduction, label_smoothing=0.25
    )
    torch.testing.assert_close(tuned, expected)


@quick
@given(
    st.integers(1, 40),
    st.sampled_from([0.0, 1e-4, 0.1, 0.9]),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([(), (3,)]),
)
def test_smoothing_of_few_classes_has_torchs_loss_and_gradient(classes, share, reduction, positions):
    logits = torch.randn(6, classes, *positions, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(classes, (6, *positions))
    labels[0] = -100
    smoothing = Smoothing(0.05, torch.device("cpu"))
    smoothing.value = share
    ours = smoothing.cross_entropy(logits, labels, reduction=reduction)
    torchs = F.cross_entropy(logits, labels, reduction=reduction, label_smoothing=share)
    torch.testing.assert_close(ours, torchs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, torchs)))


@contextmanager
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("lowered", [medium_precision, lambda: torch.autocast("cpu")])
def test_smoothing_keeps_full_precision_where_matrix_products_do_not(lowered):
    logits, labels = torch.randn(256, 20), torch.randint(20, (256,))
    smoothing = Smoothing(0.0, torch.device("cpu"))
    smoothing.value = 0.03
    with lowered():
        ours = smoothing.cross_entropy(logits, labels, reduction="none")
    exact = F.cross_entropy(logits.double(), labels, reduction="none", label_smoothing=0.03)
    torch.testing.assert_close(ours, exact.float())


@pytest.mark.parametrize(
    ("make", "style"),
    [
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), "plain"),
        (torch.optim.Adam, "coupled"),
        (torch.optim.RMSprop, "coupled"),
        (torch.optim.AdamW, "decoupled"),
        (lambda p: torch.optim.Adam(p, decoupled_weight_decay=True, fused=True), "decoupled"),
        (torch.optim.Rprop, None),
    ],
)
def test_the_style_of_decay_is_measured(make, style):
    assert decay_style(make([nn.Parameter(torch.ones(2))])) == style


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_the_decay_gradient_cancels_the_loss_gradient_where_training_comes_to_rest(kind):
    weight, targets = (
        nn.Parameter(torch.zeros(3, dtype=torch.float64)),
        torch.tensor([[0.5, -1, 2], [1.5, 3, 1]]),
    )
    options = {} if kind is torch.optim.SGD else {"betas": (0.9, 0.99)}
    optimizer = kind([weight], lr=0.01, weight_decay=0.5, **options)
    for step in range(3000):
        weight.grad = weight.detach() - targets[step % 2]
        optimizer.step()
    stand_in = weight.detach().clone().requires_grad_()
    stand_in.grad = weight.detach() - targets.mean(0)
    assert stand_in.grad.abs().min() > 0.15
    WeightDecay(optimizer).add_gradient({id(weight): stand_in})
    assert stand_in.grad.abs().max() < 0.02


def test_the_jacobian_penalty_is_half_the_squared_norm_on_average():
    net, inputs = (
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double(),
        torch.randn(4, 3).double(),
    )
    exact = torch.func.vmap(torch.func.jacrev(net))(inputs).square().sum() / 8
    with ExitStack() as hooks:
        penalty = penalties.JacobianPenalty(net, hooks)
        penalty.value = 1.0
        net(inputs.repeat(5000, 1))
        assert sum(penalty.terms()).item() == pytest.approx(exact.item(), rel=0.02)


@pytest.mark.parametrize("packed", [False, True])
def test_variational_dropout_and_the_activation_penalties(packed):
    rnn, inputs = nn.LSTM(3, 50).double(), torch.randn(6, 4, 3).double()
    clean = rnn(inputs)[0]
    with ExitStack() as hooks:
        added_dropout.variational_dropout(rnn, hooks)[1].set(0.5)
        activation, temporal = penalties.ActivationPenalty(rnn, hooks), penalties.TemporalPenalty(rnn, hooks)
        activation.value = temporal.value = 1.0
        output = (
            pad_packed_sequence(rnn(pack_padded_sequence(inputs, [6] * 4))[0])[0]
            if packed
            else rnn(inputs)[0]
        )
    mask = (output / clean).round()
    assert set(mask.unique().tolist()) == {0, 2} and (mask == mask[0]).all() and (mask[0] != mask[0, 0]).any()
    assert sum(activation.terms()).item() == pytest.approx(output.square().mean().item(), rel=1e-5)
    assert sum(temporal.terms()).item() == pytest.approx(
        (clean[1:] - clean[:-1]).square().mean().item(), rel=1e-5
    )


def test_embedding_dropout_drops_whole_words():
    embedding, tokens = nn.Embedding(40, 3), torch.arange(40).repeat(2, 1)
    with ExitStack() as hooks:
        added_dropout.embedding_dropout(embedding, hooks)[0].set(0.5)
        mask = (embedding(tokens) / embedding.weight).round()
    assert set(mask.unique().tolist()) == {0, 2} and (mask == mask[0, :, :1]).all()


def test_weight_dropout_masks_only_the_recurrent_weights():
    rnn = nn.LSTM(3, 20)
    with ExitStack() as hooks:
        added_dropout.weight_dropout(rnn, hooks)[0].set(0.5)
        rnn(torch.randn(6, 4, 3))[0].sum().backward()
    assert rnn.weight_hh_l0.grad.eq(0).float().mean() == pytest.approx(0.5, abs=0.05)
    assert rnn.weight_ih_l0.grad.ne(0).all() and all(weight.is_leaf for weight in rnn._flat_weights)
