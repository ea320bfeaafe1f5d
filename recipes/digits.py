"""The 1,797 handwritten 8x8 digits that come with scikit-learn (Alpaydin and Kaynak, UCI)."""

import torch
from sklearn.datasets import load_digits

from .splits import InMemoryData, Rows, Splits, draw


class DigitsData(InMemoryData):
    """A random split. `train_size=None` trains on every image outside the other two sets."""

    def __init__(
        self,
        *,
        train_size: int | None = 600,
        val_size: int = 500,
        test_size: int = 697,
        batch_size: int = 32,
        split_seed: int = 0,
    ) -> None:
        super().__init__(batch_size)
        self.sizes = {"test_size": test_size, "val_size": val_size, "train_size": train_size}
        self.split_seed = split_seed

    def load(self) -> Splits:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        labels = torch.tensor(digits.target, dtype=torch.long)
        test, val, train = draw(len(labels), self.split_seed, **self.sizes)
        return Splits(*(Rows(images[rows], labels[rows]) for rows in (train, val, test)))
