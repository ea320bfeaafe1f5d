"""CIFAR-10 (Krizhevsky, 2009), from the publisher's binary archive or from folders of images."""

import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .files import DataError, fetch, find, reading
from .splits import InMemoryData, Rows, Splits, draw, image_rows

URL = "https://www.cs.toronto.edu/~kriz"
ARCHIVE = "cifar-10-binary.tar.gz"
BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
SIDE = 32
CLASSES = 10


class CIFAR10Data(InMemoryData):
    """Training and validation images drawn from the training set. A size of None takes all that is left.

    `dir` holds `train/<class>/*.jpg` and `test/<class>/*.jpg`, or the binary archive, packed or unpacked.
    """

    def __init__(
        self,
        dir: str | Path = "data/cifar10",
        *,
        train_size: int | None = 4000,
        val_size: int = 1000,
        test_size: int | None = None,
        batch_size: int = 64,
        split_seed: int = 0,
        url: str | None = URL,
    ) -> None:
        super().__init__(batch_size)
        self.folder = Path(dir).expanduser()
        self.train_size, self.val_size, self.test_size = train_size, val_size, test_size
        self.split_seed = split_seed
        self.url = url

    def load(self) -> Splits:
        if train_folders := find(self.folder, "train/"):
            return self._load_folders(train_folders[0].parent)
        if find(self.folder, BATCHES[0]):
            batches = [_read_batch(path) for path in fetch(self.folder, BATCHES, None)]
        else:
            batches = _read_archive(*fetch(self.folder, [ARCHIVE], self.url))
        pool, held_out = torch.cat(batches[:-1]), batches[-1]
        train, val, test = self._draw(len(pool), len(held_out))
        return Splits(_from_records(pool, train), _from_records(pool, val), _from_records(held_out, test))

    def _draw(self, pool: int, held_out: int) -> list[Tensor]:
        val, train = draw(pool, self.split_seed, val_size=self.val_size, train_size=self.train_size)
        return [train, val, *draw(held_out, self.split_seed, test_size=self.test_size)]

    def _load_folders(self, root: Path) -> Splits:
        pool, held_out = _list_images(root / "train"), _list_images(root / "test")
        classes = sorted({path.parent.name for path in pool + held_out})
        if len(classes) > CLASSES:
            raise DataError(
                f"{root} has {len(classes)} class names, not {CLASSES}: {', '.join(classes)}. "
                "Give train and test the same class folders."
            )
        train, val, test = self._draw(len(pool), len(held_out))
        chosen = ((pool, train), (pool, val), (held_out, test))
        return Splits(
            *(_from_images([paths[row] for row in rows.tolist()], classes) for paths, rows in chosen)
        )


def _list_images(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.glob("[!.]*/[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if not paths:
        raise DataError(f"{folder} has no images. Lay them out as {folder.name}/<class>/*.jpg.")
    return paths


def _from_images(paths: Sequence[Path], classes: list[str]) -> Rows:
    images = torch.from_numpy(np.stack([_read_image(path) for path in paths])).permute(0, 3, 1, 2)
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    return image_rows(images.contiguous(), labels, torch.arange(len(paths)))


def _read_image(path: Path) -> np.ndarray:
    with reading(path, f"a {SIDE}x{SIDE} image"), Image.open(path) as image:
        if image.size != (SIDE, SIDE):
            raise ValueError(f"it is {image.width}x{image.height}")
        return np.asarray(image.convert("RGB"))


def _read_archive(path: Path) -> list[Tensor]:
    with reading(path, "CIFAR-10's binary archive", tarfile.TarError, zlib.error), tarfile.open(path) as tar:
        batches = {
            name: _records(stream.read())
            for member in tar
            if (name := Path(member.name).name) in BATCHES and (stream := tar.extractfile(member))
        }
        if missing := [name for name in BATCHES if name not in batches]:
            raise ValueError(f"it lacks {', '.join(missing)}")
    return [batches[name] for name in BATCHES]


def _read_batch(path: Path) -> Tensor:
    with reading(path, "a CIFAR-10 binary batch"):
        return _records(path.read_bytes())


def _records(content: bytes) -> Tensor:
    """A row for each image: its label, then its red, green and blue planes."""
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * SIDE * SIDE)
    if records[:, 0].max() >= CLASSES:
        raise ValueError(f"it has labels above {CLASSES - 1}")
    return torch.tensor(records)


def _from_records(records: Tensor, rows: Tensor) -> Rows:
    return image_rows(records[:, 1:].view(-1, 3, SIDE, SIDE), records[:, 0], rows)
