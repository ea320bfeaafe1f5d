"""Finding the images in a batch of any structure, and augmenting them."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def _tensors(batch: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, Mapping | list | tuple):
        for key, item in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _tensors(item, (*path, key))
    elif is_dataclass(batch):
        for field in fields(batch):
            yield from _tensors(getattr(batch, field.name), (*path, field.name))


def find_images(batch: Any) -> tuple[Path | None, bool]:
    """Where the images are, and whether the batch has a per-pixel target beside them.

    The images are the first float tensor of shape (B, C, H, W), or failing that (B, H, W).
    """
    tensors = dict(_tensors(batch))
    for dimensions in (4, 3):
        for path, images in tensors.items():
            if images.dim() == dimensions and images.is_floating_point():
                others = (tensor for key, tensor in tensors.items() if key != path)
                return path, any(other.dim() >= 3 for other in others)
    return None, False


def replace_images(batch: Any, path: Path, change: Any) -> Any:
    """A copy of `batch` with `change` applied to the item at `path`."""
    if not path:
        return change(batch)
    key, rest = path[0], path[1:]
    if isinstance(batch, tuple):
        items = [replace_images(item, rest, change) if i == key else item for i, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    batch = copy.copy(batch)
    if isinstance(batch, MutableMapping | list):
        batch[key] = replace_images(batch[key], rest, change)
    else:
        # Works on frozen dataclasses too.
        object.__setattr__(batch, key, replace_images(getattr(batch, key), rest, change))
    return batch
