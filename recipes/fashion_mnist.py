"""Fashion-MNIST (Zalando Research, MIT licence), from the publisher's four idx.gz files."""

import gzip
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .files import DataError, fetch, reading
from .splits import InMemoryData, Splits, draw, image_rows

URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FILES = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


class FashionMNISTData(InMemoryData):
    """Training and validation images drawn from the 60,000, and the publisher's test images.

    Without `dir`, the files come from Debian's `dataset-fashion-mnist` if it is installed, and
    otherwise from `data/fashion_mnist`. A size of None takes all that is left.
    """

    def __init__(
        self,
        dir: str | Path | None = None,
        *,
        train_size: int | None = 4000,
        val_size: int = 2000,
        test_size: int | None = None,
        batch_size: int = 128,
        split_seed: int = 0,
        url: str | None = URL,
    ) -> None:
        super().__init__(batch_size)
        default = DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else "data/fashion_mnist"
        self.folder = Path(dir or default).expanduser()
        self.train_size, self.val_size, self.test_size = train_size, val_size, test_size
        self.split_seed = split_seed
        self.url = url

    def load(self) -> Splits:
        paths = fetch(self.folder, FILES, self.url)
        pool, held_out = _read_pair(*paths[:2]), _read_pair(*paths[2:])
        val, train = draw(len(pool[1]), self.split_seed, val_size=self.val_size, train_size=self.train_size)
        (test,) = draw(len(held_out[1]), self.split_seed, test_size=self.test_size)
        return Splits(image_rows(*pool, train), image_rows(*pool, val), image_rows(*held_out, test))


def _read_pair(image_path: Path, label_path: Path) -> tuple[Tensor, Tensor]:
    images, labels = _read_idx(image_path, axes=3), _read_idx(label_path, axes=1)
    if len(images) != len(labels):
        raise DataError(
            f"{image_path} has {len(images)} images but {label_path.name} has {len(labels)} labels. "
            "Replace both with good copies."
        )
    return images.unsqueeze(1), labels


def _read_idx(path: Path, axes: int) -> Tensor:
    with reading(path, "a gzipped idx file", zlib.error):
        content = gzip.decompress(path.read_bytes())
        if content[:4] != bytes([0, 0, 8, axes]):
            raise ValueError(f"its header is not that of a {axes}-dimensional array of bytes")
        shape = np.frombuffer(content, ">u4", count=axes, offset=4)
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape))
