"""Spaces, the edges of their ranges, and values as Hydra overrides."""

import optuna
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_hypertune import SetupError
from lightning_hypertune.credentials import split_password
from lightning_hypertune.search import Choice, Float, Int, Options
from lightning_hypertune.search.edges import edges_of
from lightning_hypertune.search.result import spell
from lightning_hypertune.search.space import Space

QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)
CONDITIONAL = {
    "nesterov": Choice([True, False], when={"momentum": 0.9}),
    "momentum": Choice([0.0, 0.9], when={"optimizer": "sgd"}),
    "optimizer": ["adam", "sgd"],
    "lr": Float(1e-4, 1e-2, log=True),
}


def test_a_parameter_is_drawn_only_under_its_condition():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    draws = [Space(CONDITIONAL).suggest(study.ask()) for _ in range(40)]
    assert {len(draw) for draw in draws} == {2, 3, 4}
    for draw in draws:
        assert ("momentum" in draw) == (draw["optimizer"] == "sgd")
        assert ("nesterov" in draw) == (draw.get("momentum") == 0.9)


def test_a_grid_has_no_cell_twice_and_spaces_logs_by_ratio():
    cells = list(Space(CONDITIONAL).cells(3))
    assert len(cells) == len({str(cell) for cell in cells}) == 4 * 3
    assert {cell["lr"] for cell in cells} == {1e-4, 1e-3, 1e-2}
    assert Int(1, 2).points(5) == [1, 2] and Float(0, 0.3, step=0.1).points(2) == [0, 0.1, 0.2, 0.3]


def test_choices_of_any_type_come_back_as_they_were_given():
    space = Space({"widths": [[8], [8, 8]], "activation": Choice({"relu": nn.ReLU, "tanh": nn.Tanh})})
    labels = space.labels({"widths": [8, 8], "activation": nn.Tanh})
    assert labels == {"widths": "[8,8]", "activation": "tanh"}
    assert space.values(labels) == {"widths": [8, 8], "activation": nn.Tanh}
    assert space.printable(labels) == {"widths": [8, 8], "activation": "tanh"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Float(0, 1, log=True), "low > 0"),
        (lambda: Float(2, 1), "not a range"),
        (lambda: Float("a", 1), "finite numbers"),
        (lambda: Int(1, 2.5), "integers"),
        (lambda: Choice([]), "list of values"),
        (lambda: Choice([1, 1]), "twice"),
        (lambda: Choice([nn.ReLU]), "Name each"),
        (lambda: Space({}), "needs a space"),
        (lambda: Space({"x": (0, 1)}), "give a Float"),
        (lambda: Space({"x": Float(0, 1, when={"y": 1})}), "depends on y"),
        (lambda: Space({"y": ["a"], "x": Float(0, 1, when={"y": "b"})}), "not one of"),
        (lambda: Space({"x": Int(0, 1, when={"y": 1}), "y": Int(0, 1, when={"x": 1})}), "circle"),
        (lambda: Space(CONDITIONAL).labels({"rate": 1}), "rate is not searched"),
        (lambda: Space(CONDITIONAL).labels({"lr": 1}), "from 0.0001 to 0.01"),
        (lambda: Space(CONDITIONAL).labels({"optimizer": "adam", "momentum": 0.9}), "drawn only when"),
        (lambda: Options(trials=0), "trials=0"),
        (lambda: Options(method="bayes"), "tpe_hyperband"),
        (lambda: Options(monitor="val_score"), "set direction"),
        (lambda: Options(method="random", first_rung=2), "no effect"),
        (lambda: Options(queue={"x": 1}), "list of settings"),
    ],
)
def test_mistakes_name_their_remedy(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def test_the_direction_follows_from_a_clear_name():
    goals = [Options(monitor=name).goal for name in ("val_loss", "val/acc", "val_rmse", "ValF1_accuracy")]
    assert goals == ["minimize", "maximize", "minimize", "maximize"]


@pytest.mark.parametrize(
    ("parameter", "value", "spec"),
    [
        (Float(1e-4, 1e-2, log=True), 9e-3, {"low": 1e-4, "high": 0.1, "log": True}),
        (Float(1e-4, 1e-2, log=True), 1.1e-4, {"low": 1e-5, "high": 1e-2, "log": True}),
        (Float(0.0, 0.8), 0.79, {"low": 0.0, "high": 0.9}),
        (Float(0.0, 0.8), 0.0, None),
        (Int(1, 3), 3, {"low": 1, "high": 4}),
        (Int(1, 3), 1, None),
        (Choice([16, 32, 64]), 64, {"choices": [16, 32, 64, 128]}),
    ],
)
def test_a_value_on_the_edge_gets_a_wider_range(parameter, value, spec):
    (edge,) = edges_of(Space({"x": parameter}), {"x": value})
    assert edge.spec == spec and "edge of its range" in str(edge)


def test_a_value_inside_its_range_is_no_edge():
    space = Space({"log": Float(1e-4, 1, log=True), "n": Int(1, 3), "c": [16, 32, 64], "s": ["a", "b", "c"]})
    assert edges_of(space, {"log": 1e-3, "n": 2, "c": 32, "s": "a"}) == []


@QUICK
@given(st.integers(1, 500), st.integers(1, 500), st.sampled_from([Int, Float]), st.booleans(), st.booleans())
def test_a_wider_range_holds_the_old_one(low, length, kind, log, at_top):
    unit = 1 if kind is Int else 1e-3
    old = kind(low * unit, (low + length) * unit, log=log)
    (edge,) = edges_of(Space({"x": old}), {"x": old.high if at_top else old.low})
    assert edge.side == ("high" if at_top else "low")
    if edge.wider is not None:
        assert 0 <= edge.wider.low <= old.low and old.high <= edge.wider.high and edge.wider != old


TEXT = st.text("ab \\'\",=:[]1e.-", max_size=6) | st.sampled_from(["null", "True", "1e3", "nan"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT


@QUICK
@given(
    st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.just("k"), v), max_leaves=4)
)
def test_hydra_reads_an_override_back(value):
    read = OverridesParser.create().parse_override(f"key={spell(value)}").value()
    assert read == value and type(read) is type(value)


def test_a_url_without_a_password_is_left_alone():
    for url in ("postgresql://${oc.env:USER}@db:5432/a", "sqlite:///C:/me@home/a.db", "postgresql://db:1/a"):
        assert split_password(url) == (url, None)


@QUICK
@given(st.text("xyz@:/#?=${}'", min_size=1, max_size=8))
def test_a_password_is_taken_out_of_a_url(password):
    assert split_password(f"postgresql://me:{password}@db:5432/a") == ("postgresql://me@db:5432/a", password)
    assert split_password(f"postgresql://db:1/a?password={password}&b=c") == (
        "postgresql://db:1/a?b=c",
        password,
    )
