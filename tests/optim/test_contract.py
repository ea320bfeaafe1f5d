"""What any torch optimizer does, and what these refuse."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import MAKERS, flat, loss_of, network, take_step, train
from torch import nn

from lightning_hypertune import SetupError, optim

each = pytest.mark.parametrize("name", MAKERS)
quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
GPU = pytest.mark.gpus(1)


def made(name, **options):
    model = network(**options)
    return model, MAKERS[name](model.parameters())


@each
def test_it_learns_and_returns_the_closures_loss(name):
    model, optimizer = made(name, dtype=torch.float32)
    first = loss_of(model, 0)
    assert take_step(model, optimizer, 0) == first
    train(model, optimizer, range(1, 100))
    assert loss_of(model, 0) < 0.25 * first
    assert optim.sets_its_own_rate(optimizer) == (name != "schedule_free")


@each
@pytest.mark.parametrize(
    ("source", "target"),
    [("cpu", "cpu"), pytest.param("cuda", "cuda", marks=GPU), pytest.param("cuda", "cpu", marks=GPU)],
)
def test_it_resumes_with_its_step_size(name, source, target):
    model, optimizer = made(name, device=source)
    train(model, optimizer, range(10))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    expected = train(model, optimizer, range(10, 20))

    weights, state = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    model, optimizer = made(name, device=target)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    tolerance = 0 if source == "cpu" else 1e-4
    torch.testing.assert_close(
        train(model, optimizer, range(10, 20)).cpu(), expected.cpu(), rtol=0, atol=tolerance
    )


@each
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_carries_on_alike(name, clone):
    original = made(name)
    torch.optim.lr_scheduler.ExponentialLR(original[1], 0.9)
    train(*original, range(5))
    twin = clone(original)
    assert torch.equal(train(*twin, range(5, 12)), train(*original, range(5, 12)))


@each
def test_weights_without_a_gradient_stay_until_they_get_one(name):
    model, optimizer = made(name)
    optimizer.step(lambda: None)
    model[0].requires_grad_(False)
    before = model[0].weight.clone()
    train(model, optimizer, range(5))
    assert torch.equal(model[0].weight, before)
    model.requires_grad_(True)
    assert train(model, optimizer, range(5)).isfinite().all() and not torch.equal(model[0].weight, before)


@each
def test_group_multipliers_are_honoured_or_refused(name):
    first, second = (nn.Parameter(torch.zeros(3, dtype=torch.float64)) for _ in range(2))
    lr = MAKERS[name]([first]).defaults["lr"]
    optimizer = MAKERS[name]([first])
    if name in ("prodigy", "dadapt"):
        with pytest.raises(SetupError, match="one rate for all"):
            optimizer.add_param_group({"params": [second], "lr": lr / 10})
        return
    optimizer.add_param_group({"params": [second], "lr": lr / 10})

    def closure():
        first.grad, second.grad = torch.ones_like(first), torch.ones_like(second)
        return first.sum() + second.sum()

    optimizer.step(closure)
    assert first.max() < 0
    torch.testing.assert_close(second, first / 10)


@quick
@given(scale=st.floats(1e-1, 1e3), name=st.sampled_from(["dog", "ldog", "cocob", "mechanic"]))
def test_the_scale_of_the_loss_does_not_matter(scale, name):
    ends = []
    for factor in (1.0, scale):
        model, optimizer = made(name)
        for p in model.parameters():
            p.register_hook(lambda gradient, factor=factor: gradient * factor)
        ends.append(train(model, optimizer, range(12)))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-4)


@quick
@given(
    name=st.sampled_from(["dog", "ldog", "schedule_free"]),
    moves=st.lists(st.sampled_from(["step", "step", "eval", "train"]), min_size=3, max_size=12),
)
def test_switching_at_any_time_leaves_training_as_it_was(name, moves):
    (model, optimizer), steps = made(name), 0
    for move in moves:
        if move == "step":
            take_step(model, optimizer, steps)
            steps += 1
        else:
            getattr(optimizer, move)()
    optimizer.train()
    assert torch.equal(flat(model), train(*made(name), range(steps)))


@quick
@given(
    name=st.sampled_from(["dog", "ldog", "cocob", "mechanic", "gpc"]),
    gradients=st.lists(st.sampled_from([0.0, 1e-30, -1e-6, 1.0, -1e12]), min_size=1, max_size=8),
)
def test_extreme_gradients_leave_the_weights_finite(name, gradients):
    weight = nn.Parameter(torch.zeros(2))
    optimizer = MAKERS[name]([weight])
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    assert weight.isfinite().all() and (any(gradients) or not weight.any())


@pytest.mark.parametrize("name", ["dog", "ldog", "cocob", "gpc"])
def test_sparse_gradients_act_as_dense_ones(name):
    ends = []
    for sparse in (False, True):
        table = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=sparse)
        optimizer = MAKERS[name](table.parameters())
        for row in (1, 3, 1):
            optimizer.zero_grad()
            table(torch.tensor([row, 4])).square().sum().backward()
            optimizer.step()
        ends.append(table.weight)
    torch.testing.assert_close(*ends)


def test_a_gradient_from_the_averaged_weights_is_refused():
    model, optimizer = made("dog")
    train(model, optimizer, range(3))
    optimizer.eval()
    with pytest.raises(SetupError, match=r"call optimizer\.train"):
        optimizer.step()


def test_samuel_gives_experts_the_same_noise_and_outlives_one_that_diverges():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    masks = []
    model[2].register_forward_hook(lambda layer, inputs, output: masks.append(output == 0))
    base = torch.optim.SGD(model.parameters(), 0.01)
    optimizer = optim.SAMUEL(base, factors=[1e30, 1], restart=8, buffers=model.buffers())
    train(model, optimizer, range(7))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[1], masks[3])
    assert optimizer.probabilities == [0, 1] and optimizer.factor == 1
    assert model[1].num_batches_tracked == 7 and all(t.isfinite().all() for t in model.state_dict().values())
    take_step(model, optimizer, 7)
    assert optimizer.probabilities == [0.5, 0.5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: optim.DoG(p, -1.0), "lr must be"),
        (lambda p: optim.LDoG(p, start=0), "start must be"),
        (lambda p: optim.COCOB(p, alpha="big"), "alpha must be"),
        (lambda p: optim.DoG([nn.Parameter(torch.ones(2).bfloat16())]), "bf16-mixed"),
        (lambda p: optim.Mechanic(p), "takes an optimizer"),
        (lambda p: optim.Mechanic(optim.DoG(p)), "DoG cannot be steered"),
        (lambda p: optim.Mechanic(torch.optim.SGD(p)).load_state_dict({}), "another optimizer"),
        (lambda p: optim.SAMUEL(torch.optim.SGD(p), factors=[1]), "2 or more"),
        (lambda p: optim.SAMUEL(torch.optim.SGD(p)).step(), "closure"),
        (lambda p: optim.Prodigy(p, use_bias_correction=True), "no option use_bias_correction"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(SetupError, match=message):
        make(list(network().parameters()))
