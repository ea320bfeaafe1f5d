"""The command line, data and figure that the examples share."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from lightning_hypertune.recipes.digits import DigitsData
from lightning_hypertune.recipes.fashion_mnist import FashionMNISTData
from lightning_hypertune.recipes.files import DataError

IMAGES = "Fashion-MNIST's folder, downloaded if empty (default: scikit-learn's digits)"


class Outcome(NamedTuple):
    figure: Figure
    results: dict[str, float]


class Labelled(NamedTuple):
    inputs: Tensor
    targets: Tensor


def count(text: str) -> int:
    """The type of an option that must be a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def run(
    name: str,
    experiment: Callable[[argparse.Namespace], Outcome],
    arguments: Sequence[str] | None,
    *,
    description: str | None,
    counts: Mapping[str, int],
    data: str | None = None,
) -> dict[str, float]:
    """Parse `arguments`, run the experiment, and write NAME.png and NAME.json. Returns the results.

    `counts` maps the names of integer options to their defaults. `data` is the help of --data, for an
    example that reads any.
    """
    parser = argparse.ArgumentParser(
        f"python -m {__package__}.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--out", type=Path, default=Path("outputs/examples"), help="a folder (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    if data:
        parser.add_argument("--data", type=Path, help=data)
    for option, default in counts.items():
        flag = "--" + option.replace("_", "-")
        parser.add_argument(flag, type=count, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)

    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written to: {error}")
    torch.manual_seed(options.seed)
    try:
        figure, results = experiment(options)
    except DataError as error:
        parser.error(str(error))
    figure.savefig(options.out / f"{name}.png")
    (options.out / f"{name}.json").write_text(json.dumps(results, indent=2) + "\n")
    for key, value in results.items():
        print(f"{key}: {value:.4g}")
    print(f"Wrote {options.out / name}.png")
    return results


def image_splits(folder: Path | None, train_size: int, val_size: int, test_size: int) -> list[Labelled]:
    """Training, validation and test images as flat float32 rows in [0, 1], with labels from 0 to 9."""
    sizes = {"train_size": train_size, "val_size": val_size, "test_size": test_size}
    source = DigitsData(**sizes) if folder is None else FashionMNISTData(folder, **sizes)
    return [Labelled(rows.tensors[0].flatten(1), rows.tensors[1]) for rows in source.splits]


def accuracy(scores: Tensor, labels: Tensor) -> float:
    return (scores.argmax(1) == labels).double().mean().item()


def panels(*titles: str) -> tuple[Figure, list[Axes]]:
    """A row of plots, one for each title. The figure is unknown to pyplot, so it needs no display."""
    figure = Figure(figsize=(5 * len(titles), 4), dpi=120, layout="constrained")
    row = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(row, titles, strict=True):
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def show_images(axes: Axes, rows: Tensor, *, across: int = 5) -> None:
    """Tile flat square images, each scaled to its own range."""
    side = round(rows.shape[1] ** 0.5)
    rows = rows.detach() - rows.detach().amin(1, keepdim=True)
    images = (rows / rows.amax(1, keepdim=True).clamp_min(1e-12)).view(-1, side, side)
    tiles = torch.nn.functional.pad(images, (0, 1, 0, 1, 0, -len(images) % across), value=torch.nan)
    sheet = tiles.view(-1, across, side + 1, side + 1).transpose(1, 2).reshape(-1, across * (side + 1))
    axes.imshow(sheet.numpy(), cmap="gray")
    axes.set_axis_off()
