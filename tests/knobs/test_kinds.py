"""What sets some knobs apart: rates on attention weights, and penalties that have a published strength."""

import pytest
import small
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import tiny_bert

from lightning_hypertune import STNCallback
from lightning_hypertune.knobs.dropout import find_dropout
from lightning_hypertune.knobs.scale import Scale


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.floats(0, 0.99), st.floats(0, 0.4))
def test_a_bend_of_three_is_three_drops_in_a_row(position, low):
    scale = Scale(low, 0.9, bend=3)
    share = 3 * position - 3 * position**2 + position**3
    assert scale.value(position) == pytest.approx(low + share * (0.9 - low), abs=1e-12)
    assert scale.position(scale.value(position)) == pytest.approx(position, abs=1e-9)


class CausalSelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_dropout, self.resid_dropout, self.proj_drop = (nn.Dropout(0.1) for _ in range(3))
        self.dropout = 0.1


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (lambda: nn.TransformerDecoderLayer(8, 2), {"self_attn", "multihead_attn"}),
        (tiny_bert, {"bert.encoder.layer.0.attention.self.dropout"}),
        (lambda: nn.Sequential(CausalSelfAttention(), nn.Dropout()), {"0.attn_dropout", "0.dropout"}),
    ],
)
def test_only_rates_on_attention_weights_are_bent(model, names):
    bent = {knob.name.removeprefix("dropout/") for knob in find_dropout(model()) if knob.scale.bend != 1}
    assert bent == names


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(32, 3)

    def forward(self, inputs):
        tokens = self.embed(inputs.view(-1, 4, 2))
        mixed = F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.1 * self.training)
        return self.head(self.drop(mixed).flatten(1))


def rates_of(**options):
    tuner = STNCallback("dropout/*", start={"dropout/*": 0.0}, **options)
    small.fit(tuner, model=lambda: small.Net(Attending()), max_epochs=40)
    return tuner.values["dropout/net:0"], tuner.values["dropout/net.drop"]


def test_attention_dropout_rises_further_unless_it_is_tied():
    attention, hidden = rates_of()
    assert attention > 1.5 * hidden > 0
    attention, hidden = rates_of(tie="dropout/*")
    assert attention == hidden > 0


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 3, batch_first=True)

    def forward(self, inputs):
        return self.rnn(inputs.view(-1, 4, 2))[0][:, -1]


class Regressing(small.Net):
    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), torch.eye(3)[batch[1]])


@pytest.mark.parametrize(
    ("module", "options", "expected"),
    [
        (small.Net, {}, [2, 1]),
        (Regressing, {}, [0, 0]),
        (small.Net, {"lr": 0.0}, [0, 0]),
        (small.Net, {"start": {"*_penalty": 0.0}}, [0, 0]),
        (small.Net, {"bounds": {"*_penalty": (0, 1.5)}}, [1.5, 1]),
    ],
)
def test_an_rnns_penalties_start_as_published_beside_a_cross_entropy(module, options, expected):
    names = ["activation_penalty", "temporal_penalty"]
    tuner = STNCallback(add=names, **options)
    small.fit(tuner, model=lambda: module(Reading()), max_epochs=3)
    assert [tuner.schedule.at(0)[name] for name in names] == expected
