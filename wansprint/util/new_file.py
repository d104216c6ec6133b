"""Writes files atomically: a file appears whole under a new name, or not at all.

The `check_` functions let a caller fail before long work, and not after it.
"""

import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .errors import WanSprintError, first_line


@dataclass
class NewFile:
    file: BinaryIO
    path: Path  # This is the temporary path until `new_file` exits, and then the final one.


def numbered(stem: str, counter: int, suffix: str) -> Iterator[str]:
    """Yields names with a rising number, as ComfyUI names its outputs."""
    return (f"{stem}_{number:05}_{suffix}" for number in itertools.count(counter))


def check_new(path: Path) -> None:
    if os.path.lexists(path):
        raise WanSprintError(f"{path} exists, and WanSprint replaces no file. Choose another name, or remove it.")
    check_name(path)


def check_name(path: Path) -> None:
    """Creates and removes the file, since only the file system knows its limits on names. Most count in bytes."""
    try:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.unlink()
    except OSError as error:
        raise WanSprintError(
            f"A file cannot be named {path.name}, which takes {len(os.fsencode(path.name))} bytes: {error.strerror}. "
            "Choose another name."
        ) from None


def check_writable(folder: Path) -> None:
    """Creates the folder, and raises if no file can be written in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise WanSprintError(f"The folder {folder} cannot be written to: {error.strerror}.") from None


@contextmanager
def new_file(folder: Path, names: Iterable[str], size: int, draft_name: str = "") -> Iterator[NewFile]:
    """Opens a temporary file for `size` bytes, which on success gets the first of `names` that is free."""
    draft = folder / (draft_name or f".{uuid.uuid4().hex}.partial")
    try:
        free = shutil.disk_usage(folder).free
        if free < size:
            raise WanSprintError(
                f"The file needs {size / 2**30:.2f} GiB, and the output folder's disk has {free / 2**30:.2f} GiB free. "
                "Nothing was saved. Free some space."
            )
        with draft.open("xb") as file:
            target = NewFile(file, draft)
            yield target
            file.flush()
            os.fsync(file.fileno())
        target.path = _publish(draft, names)
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise WanSprintError(f"The file cannot be written: {cause}. Nothing was saved. Check the disk.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _publish(draft: Path, names: Iterable[str]) -> Path:
    for name in names:
        path = draft.with_name(name)
        with suppress(FileExistsError):
            _name_without_replacing(draft, path)
            return path
    # Another file has taken the only name meanwhile, and that must not cost hours of work.
    return _publish(draft, numbered(path.stem, 1, path.suffix))


def _name_without_replacing(draft: Path, path: Path) -> None:
    """Gives the file its name in one step, so that a kill leaves nothing under that name, or all of the file."""
    if os.name == "nt":
        draft.rename(path)
        return
    try:
        path.hardlink_to(draft)
    except OSError:  # exFAT and some shares have no links. There an empty file claims the name.
        path.touch(exist_ok=False)
        try:
            draft.replace(path)
        except OSError:
            path.unlink()
            raise
