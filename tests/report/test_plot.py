import pytest

from lightning_hypertune.report.plot import plot_runs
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
    legends = [axes.get_legend() for axes in figure.axes]
    assert all(len({line.get_color() for line in axes.lines}) == len(axes.lines) for axes in figure.axes)
    assert len({text.get_text() for legend in legends for text in legend.get_texts()}) == count
    boxes = [legend.get_window_extent() for legend in legends]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_the_losses_come_first_and_survive_an_export(tmp_path):
    schedule = schedule_of({"dropout/a": [0.1, 0.2]})
    for point in (
        ("validation", 10, 0.7),
        ("training", 3, 2.0),
        ("training", 6, float("nan")),
        ("training", 9, 1.0),
    ):
        schedule.losses.add(*point)
    schedule.export(tmp_path)
    losses, _ = Schedule.load(tmp_path, losses=True).plot().axes
    assert [line.get_xydata().tolist() for line in losses.lines] == [[[3, 2], [9, 1]], [[10, 0.7]]]
    assert [text.get_text() for text in losses.get_legend().get_texts()] == [
        "training = 1",
        "validation = 0.7",
    ]

    schedule_of({"dropout/a": [0.3]}).export(tmp_path)
    assert not Schedule.load(tmp_path, losses=True).losses


def test_overlaid_runs_keep_their_colour_where_their_knobs_differ():
    runs = {
        "_$a^$": schedule_of({"dropout/a": [0.1], "l1": [0.0]}),
        "b": schedule_of({"l1": [1], "dropout/$^$": [0.5]}),
    }
    runs["b"].losses.add("validation", 5, 1.0)
    figure = plot_runs(runs)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    names = {
        line.get_color(): text.get_text() for line, text in zip(legend.get_lines(), legend.texts, strict=True)
    }
    assert [
        (axes.get_title("left"), [names[line.get_color()] for line in axes.lines]) for axes in figure.axes
    ] == [
        ("validation loss", ["b"]),
        ("dropout/a", ["_$a^$"]),
        ("dropout/$^$", ["b"]),
        ("l1", ["_$a^$", "b"]),
    ]


def test_long_titles_of_an_overlay_are_whole_and_stay_apart():
    names = [f"dropout/bert.encoder.layer.{layer}.attention.output.dropout" for layer in range(4)]
    figure = plot_runs({"a": schedule_of({name: [0.1] for name in names})})
    figure.draw_without_rendering()
    assert [axes.get_title("left").replace("\n", "") for axes in figure.axes] == names
    titles = figure.findobj(lambda artist: getattr(artist, "get_text", str)().startswith("dropout/"))
    boxes = [title.get_window_extent() for title in titles]
    assert len(boxes) == 4 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_names_are_drawn_as_typed(tmp_path):
    figure = schedule_of({"$a^$/_$b^$": [1, 2]}).plot(path := tmp_path / "new" / "plot.png")
    assert path.read_bytes().startswith(b"\x89PNG")
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == "$a^$/_$b^$ = 2"


def test_an_empty_schedule_is_refused():
    with pytest.raises(ValueError, match="nothing to plot"):
        Schedule().plot()


def test_pyplot_does_not_own_the_figure():
    assert schedule_of({"a": [1]}).plot().canvas.manager is None
