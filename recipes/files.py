"""Finding a data set's files in a folder, and downloading them into an empty one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

from torch.hub import download_url_to_file


class DataError(ValueError):
    """The data is missing or damaged, or cannot give what was asked of it."""


def find(folder: Path, pattern: str) -> list[Path]:
    """Return the matches nearest to `folder`, looking as deep as an unpacked archive nests them."""
    for prefix in ("", "*/", "*/*/"):
        matches = folder.glob(prefix + pattern)
        if visible := [path for path in matches if not _is_hidden(path.relative_to(folder))]:
            return sorted(visible)
    return []


def fetch(folder: Path, names: Sequence[str], url: str | None) -> list[Path]:
    """Return the path of each named file, downloading it from `url`/name if the folder is empty.

    A folder that holds only some of the named files counts as empty, so a broken download carries on.
    """
    if folder.is_file():
        raise DataError(f"{folder} is a file. Set data.dir to the folder that holds {', '.join(names)}.")
    missing = [name for name in names if not find(folder, name)]
    others = [path for path in folder.glob("[!.]*") if path.name not in names and path.suffix != ".partial"]
    if missing and (others or url is None):
        remedy = ", or to an empty folder to download the data" if url else ""
        raise DataError(
            f"{folder} lacks {', '.join(missing)}. Set data.dir to the folder with the data{remedy}."
        )
    for name in missing:
        _download(f"{str(url).rstrip('/')}/{name}", folder / name)
    return [find(folder, name)[0] for name in names]


@contextmanager
def reading(path: Path, expected: str, *faults: type[Exception]) -> Iterator[None]:
    """Turn a failure to read or parse `path` into a `DataError` that names it."""
    caught: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, *faults)
    try:
        yield
    except DataError:
        raise
    except caught as error:
        raise DataError(
            f"{path} cannot be read as {expected}: {error}. Replace it with a good copy."
        ) from error


def _download(url: str, target: Path) -> None:
    print(f"Downloading {url} to {target}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        download_url_to_file(url, str(target))
    except (OSError, ValueError, HTTPException) as error:
        raise DataError(
            f"Could not download {url}: {error}. Put that file in {target.parent}, "
            "or set data.dir to a folder that has it."
        ) from error


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)
