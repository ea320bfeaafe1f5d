"""Regression on a table of numbers, such as the UCI sets."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanSquaredError, Metric

from .files import DataError, fetch, find
from .splits import InMemoryData, Rows, Splits, draw
from .supervised import Supervised, dropout_rates
from .tables import column_index, read_table

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/wine-quality"
RED_WINE = "winequality-red.csv"


class Regressor(Supervised):
    """Dense layers, with dropout on the input and after each hidden layer.

    The loss is the mean squared error of the standardised target. The RMSE is multiplied by
    `target_scale`, which puts it in the table's own units.
    """

    def __init__(
        self,
        features: int,
        *,
        target_scale: float = 1.0,
        dropout: float | Sequence[float] = 0.0,
        widths: Sequence[int] = (256, 256),
        optimizer: str = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: str = "constant",
    ) -> None:
        super().__init__("rmse", MeanSquaredError(squared=False), optimizer, lr, weight_decay, schedule)
        self.save_hyperparameters()
        self.target_scale = target_scale
        first, *rates = dropout_rates(dropout, len(widths) + 1)
        self.net = nn.Sequential(nn.Dropout(first))
        for width, rate in zip(widths, rates, strict=True):
            self.net.extend([nn.Linear(features, width), nn.ReLU(), nn.Dropout(rate)])
            features = width
        self.net.append(nn.Linear(features, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs).squeeze(-1)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output, target)

    def update_score(self, score: Metric, output: Tensor, target: Tensor) -> None:
        score.update(self.target_scale * output.float(), self.target_scale * target)


class TabularData(InMemoryData):
    """A random split of one table, with every column standardised on the training rows.

    `file` is a path, or a name inside `dir`. Without it the folder's only table is used, and an empty
    folder gets UCI's red wine table (Cortez et al., 2009). `drop` lists columns to leave out, and `target`
    is one of the rest; both take names or indices.
    """

    def __init__(
        self,
        dir: str | Path = "data/tabular",
        *,
        file: str | Path | None = None,
        target: int | str = -1,
        drop: Sequence[int | str] = (),
        decimal: str = ".",
        val_fraction: float = 0.2,
        test_fraction: float = 0.2,
        train_size: int | None = None,
        batch_size: int = 64,
        split_seed: int = 0,
        url: str | None = URL,
    ) -> None:
        super().__init__(batch_size)
        if not (val_fraction > 0 and test_fraction > 0 and val_fraction + test_fraction < 1):
            raise DataError(
                "val_fraction and test_fraction must be positive and sum to less than 1, "
                f"not {val_fraction} and {test_fraction}."
            )
        self.folder = Path(dir).expanduser()
        self.file, self.target, self.decimal = file, target, decimal
        self.drop = [drop] if isinstance(drop, int | str) else drop
        self.val_fraction, self.test_fraction, self.train_size = val_fraction, test_fraction, train_size
        self.split_seed = split_seed
        self.url = url

    @property
    def features(self) -> int:
        """The number of input columns."""
        return self._unscaled[0].shape[1] - 1

    @property
    def target_scale(self) -> float:
        """The target's standard deviation over the training rows."""
        return _deviation(self._unscaled[0])[-1].item()

    def load(self) -> Splits:
        mean, deviation = self._unscaled[0].mean(0), _deviation(self._unscaled[0])
        scaled = (((part - mean) / deviation).float() for part in self._unscaled)
        return Splits(*(Rows(part[:, :-1].contiguous(), part[:, -1].contiguous()) for part in scaled))

    @cached_property
    def _unscaled(self) -> list[Tensor]:
        """The training, validation and test rows, with the target last."""
        table = read_table(self._locate(), decimal=self.decimal, drop=self.drop)
        count, width = table.values.shape
        target = column_index(self.target, table.names, width, "target")
        values = table.values[:, [*range(target), *range(target + 1, width), target]]
        test, val, train = draw(
            count,
            self.split_seed,
            test_size=max(1, round(self.test_fraction * count)),
            val_size=max(1, round(self.val_fraction * count)),
            train_size=self.train_size,
        )
        return [values[train], values[val], values[test]]

    def _locate(self) -> Path:
        tables = [
            path for suffix in ("csv", "tsv", "txt", "data") for path in find(self.folder, f"*.{suffix}")
        ]
        names = ", ".join(path.name for path in tables) or "no table"
        if self.file is not None:
            given = Path(self.file).expanduser()
            for path in (self.folder / given, given, *(path for path in tables if path.name == str(given))):
                if path.is_file():
                    return path
            raise DataError(f"There is no file {given}, and {self.folder} holds {names}. Correct data.file.")
        if len(tables) > 1:
            raise DataError(f"{self.folder} holds {names}. Choose one, as in data.file={tables[0].name}.")
        if self.folder.is_file():
            return self.folder
        return (tables or fetch(self.folder, [RED_WINE], self.url))[0]


def _deviation(rows: Tensor) -> Tensor:
    constant = (rows == rows[0]).all(0)
    return rows.std(0, correction=0).masked_fill(constant, 1.0)
