import pytest

from lightning_hypertune.report.schedule import Schedule


def schedule_of(columns):
    steps = [10 * row for row in range(len(next(iter(columns.values()))))]
    return Schedule.from_state_dict({"format_version": 1, "steps": steps, "columns": columns})


def test_each_kind_has_a_panel_whose_axis_shows_all_its_values():
    columns = {
        "dropout/a": [0.1, 0.2, 0.3],
        "weight_decay/0": [0, 1e-6, 1e-2],
        "dropout/b": [0.5, 0.4, 0.0],
        "ar_penalty": [1e-3, 1, 2],
        "l1": [0, 0, 0],
        "augment/rotation": [0, 10, 30],
        "augment/translation": [0, 0.1, 0.2],
    }
    panels = {axes.get_title("left"): axes for axes in schedule_of(columns).plot().axes}
    assert {kind: axes.get_yscale() for kind, axes in panels.items()} == {
        "dropout": "linear",
        "weight_decay": "symlog",
        "ar_penalty": "log",
        "l1": "linear",
        "augment": "symlog",
    }
    for name, values in columns.items():
        axes = panels[name.split("/")[0]]
        assert values in [list(line.get_ydata()) for line in axes.lines]
        assert axes.get_ylim()[0] < min(values) <= max(values) < axes.get_ylim()[1]


@pytest.mark.parametrize("count", [1, 40])
def test_every_knob_has_its_own_style_and_a_label_inside_the_figure(count):
    figure = schedule_of({f"dropout/{'block.' * 20}{n}": [n / 50] for n in range(count)}).plot()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == count
    assert len({text.get_text() for text in axes.get_legend().get_texts()}) == count
    assert all(figure.bbox.contains(*corner) for corner in axes.get_legend().get_window_extent().corners())


def test_names_are_drawn_as_typed(tmp_path):
    figure = schedule_of({"$a^$/_$b^$": [1, 2]}).plot(path := tmp_path / "new" / "plot.png")
    assert path.read_bytes().startswith(b"\x89PNG")
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == "_$b^$ = 2"


def test_an_empty_schedule_is_refused():
    with pytest.raises(ValueError, match="nothing to plot"):
        Schedule().plot()


def test_pyplot_does_not_own_the_figure():
    assert schedule_of({"a": [1]}).plot().canvas.manager is None
