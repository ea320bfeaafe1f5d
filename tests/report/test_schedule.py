import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hypertune.report.schedule import Schedule


def build(*rows):
    schedule = Schedule()
    for step, values in rows:
        schedule.append(step, values)
    return schedule


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 30), min_size=1), st.floats(0, 40))
def test_at_gives_the_latest_row_appended_at_or_before_the_step(steps, query):
    steps.sort()
    schedule = build(*((step, {"a": index}) for index, step in enumerate(steps)))
    expected = max(index for index, step in enumerate(steps) if step <= max(query, steps[0]))
    assert schedule.at(query) == {"a": expected}
    assert schedule.steps == sorted(set(steps))
    assert len(schedule) == len(set(steps))


def test_values_are_matched_by_name_and_stored_as_floats():
    schedule = build((0, {"b": torch.tensor(0.5), "a": 1}), (3, {"a": 2, "b": 3}))
    assert schedule.names == ["b", "a"]
    assert schedule.columns == {"b": [0.5, 3.0], "a": [1.0, 2.0]}
    assert {type(value) for value in schedule.at(0).values()} == {float}


def test_equality_compares_steps_names_and_values():
    schedule = build((0, {"a": 1}))
    assert schedule == build((0, {"a": 1}))
    assert schedule not in [build((1, {"a": 1})), build((0, {"b": 1})), build((0, {"a": 2})), Schedule(), 1]


@pytest.mark.parametrize(
    ("step", "values", "message"),
    [(4, {"a": 1}, "go back"), (6, {"b": 1}, "same knobs"), (5, {"a": float("nan")}, "finite")],
)
def test_a_bad_row_is_refused_and_changes_nothing(step, values, message):
    schedule = build((5, {"a": 0}))
    with pytest.raises(ValueError, match=message):
        schedule.append(step, values)
    assert schedule == build((5, {"a": 0}))


@pytest.mark.parametrize("name", ["", " a", "Step", "format_version", "Format Version"])
def test_a_name_that_could_not_be_read_back_is_refused(name):
    with pytest.raises(ValueError, match="cannot be a column"):
        build((0, {name: 1}))


def test_an_empty_schedule_has_no_values():
    with pytest.raises(ValueError, match="empty"):
        Schedule().at(0)


def test_state_is_a_copy_that_loads_with_weights_only():
    schedule = build((0, {"a": 0.1}), (7, {"a": 0.2}))
    state = schedule.state_dict()
    schedule.append(7, {"a": 0.9})
    torch.save(state, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert Schedule.from_state_dict(loaded) == build((0, {"a": 0.1}), (7, {"a": 0.2}))
    with pytest.raises(ValueError, match="Upgrade"):
        Schedule.from_state_dict(state | {"format_version": 2})


def test_joined_schedules_keep_each_knobs_value_at_every_step():
    knobs, rate = Schedule(), Schedule()
    for step, value in ((0, 0.1), (25, 0.2), (100, 0.3)):
        knobs.append(step, {"weight_decay": value})
    for step, value in ((0, 0.01), (1, 9.0), (30, 4.0), (90, 0.1), (100, 0.1)):
        rate.append(step, {"lr_multiplier": value})
    joined = knobs.joined(rate)
    assert joined.steps == [0, 1, 25, 30, 90, 100]
    assert all(joined.at(step) == knobs.at(step) | rate.at(step) for step in range(101))
    assert joined.tuned == {"weight_decay": 0.3, "lr_multiplier": 4.0}
    assert "+tuner.values={lr_multiplier:4.0}" in joined.overrides()
    assert Schedule.constant(joined.tuned).tuned == joined.tuned
