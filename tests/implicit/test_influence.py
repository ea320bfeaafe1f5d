"""Influence scores against the dense formula, and against really leaving each example out."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune.implicit import influence

DECAY, COUNT = 0.1, 200


def draw(count, seed):
    rng = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 5, generator=rng, dtype=torch.float64)
    return inputs, inputs.sum(1) + torch.randn(count, generator=rng, dtype=torch.float64)


TRAIN, VAL = draw(COUNT, 0), draw(50, 1)
HESSIAN = TRAIN[0].T @ TRAIN[0] / COUNT + DECAY * torch.eye(5).double()


def fitted(shares):
    inputs = TRAIN[0].T * shares / COUNT
    return torch.linalg.solve(inputs @ TRAIN[0] + DECAY * torch.eye(5).double(), inputs @ TRAIN[1])


WEIGHT = fitted(torch.ones(COUNT))


def scored(train=None, reduce=lambda losses: losses, **options):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(5, 1, bias=False, dtype=torch.float64))
    model[1].weight.data.copy_(WEIGHT)
    result = influence(
        model,
        lambda batch: reduce((model(batch[0])[:, 0] - batch[1]).square() / 2),
        DataLoader(TensorDataset(*TRAIN), 32) if train is None else train,
        DataLoader(TensorDataset(*VAL), 16),
        **{"weight_decay": DECAY, "damping": 0.0} | options,
    )
    assert model[0].training and model[1].weight.grad is None
    return result


def test_scores_follow_the_dense_formula():
    direction = torch.linalg.solve(HESSIAN, VAL[0].T @ (VAL[0] @ WEIGHT - VAL[1]) / 50)
    result = scored()
    expected = (TRAIN[0] @ WEIGHT - TRAIN[1]) * (TRAIN[0] @ direction) / COUNT
    torch.testing.assert_close(result.scores, expected, rtol=1e-6, atol=1e-12)
    assert result.residual < 1e-8 < scored(steps=1).residual


@pytest.mark.parametrize("hessian_examples", [COUNT, 100])
def test_scores_predict_the_effect_of_leaving_an_example_out(hessian_examples):
    def val_loss(weight):
        return (VAL[0] @ weight - VAL[1]).square().mean() / 2

    effects = torch.stack([val_loss(fitted(1 - row)) - val_loss(WEIGHT) for row in torch.eye(COUNT)])
    assert torch.cosine_similarity(scored(hessian_examples=hessian_examples).scores, effects, 0) > 0.95


def test_random_losses_give_a_warning():
    with pytest.warns(UserWarning, match="different losses"):
        scored(reduce=lambda losses: losses * torch.rand_like(losses))


def test_inference_mode_and_a_sparse_embedding_change_no_score():
    model = nn.Embedding(3, 1)

    def scores():
        data = [[(torch.arange(6) % 3, torch.arange(6.0) * sign)] for sign in (1, -1)]
        return influence(model, lambda batch: (model(batch[0])[:, 0] - batch[1]).square(), *data).scores

    expected, model.sparse = scores(), True
    with torch.inference_mode():
        assert torch.equal(scores(), expected) and model.sparse


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": DataLoader(TensorDataset(*TRAIN), 32, shuffle=True)}, "shuffle=False"),
        (
            {"train": DataLoader([(x[None], y[None]) for x, y in zip(*TRAIN, strict=True)][:20], None, True)},
            "shuffle=False",
        ),
        ({"reduce": torch.detach}, "no trainable weight"),
        ({"reduce": lambda losses: losses.detach().requires_grad_()}, "not a copy"),
        ({"train": iter([TRAIN])}, "not an iterator"),
        ({"train": []}, "no batch"),
        ({"reduce": torch.mean}, "reduction='none'"),
        ({"damping": -1}, "0 or more"),
        ({"steps": 0}, "positive integer"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        scored(**options)
