"""Opens a safetensors file, or says what is wrong with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from .errors import WanSprintError, first_line

# What failed downloads and other formats start with, in lower case.
IMPOSTORS = (
    ((b"<!doctype", b"<html", b"<?xml"), "is a web page. Download the file itself, not the page about it."),
    ((b"version https://git-lfs",), "is a Git LFS pointer. Run `git lfs pull`, or download the file itself."),
    ((b"pk\x03\x04",), "is a zip archive or a pickled checkpoint. Use a .safetensors file, or a stock loader."),
)


@contextmanager
def open_tensors(path: Path, name: str) -> Iterator[safetensors.safe_open]:
    """Errors call the file `name`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (OSError, RuntimeError) as error:
        raise WanSprintError(f"{name} cannot be read: {first_line(error)}") from None
    except safetensors.SafetensorError as error:
        raise WanSprintError(f"{name} {_diagnose(path, error)}") from None


def stamp_of(path: Path) -> tuple[int, ...]:
    """Changes when the file does, also for a copy that keeps its size and its date."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _diagnose(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        return "is empty. Download it again."
    for signatures, verdict in IMPOSTORS:
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(signatures):
            return verdict
    if start[8:9] == b"{":
        return f"is cut off or damaged ({first_line(error)}). Download it again."
    return f"is not a safetensors file ({first_line(error)}). Download it again, or use a stock loader."
