"""A file that appears whole under a new name, or not at all."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import WanSprintError, first_line


@dataclass
class Target:
    file: BinaryIO
    path: Path
    """Its final one, once the context has ended."""


@contextmanager
def new_file(folder: Path, stem: str, counter: int, size: int) -> Iterator[Target]:
    """`<stem>_<number>_.safetensors`, with the first free number from `counter` on."""
    draft = folder / f".{uuid.uuid4().hex}.partial"
    try:
        if (free := shutil.disk_usage(folder).free) < size:
            raise WanSprintError(
                f"The file needs {size / 2**30:.2f} GiB, and the output folder's disk has {free / 2**30:.2f} GiB free. "
                "Nothing was saved. Free some space."
            )
        with draft.open("xb") as file:
            target = Target(file, draft)
            yield target
            file.flush()
            os.fsync(file.fileno())
        target.path = _publish(draft, stem, counter)
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise WanSprintError(f"The file cannot be written: {cause}. Nothing was saved. Check the disk.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _publish(draft: Path, stem: str, counter: int) -> Path:
    for number in itertools.count(counter):
        path = draft.with_name(f"{stem}_{number:05}_.safetensors")
        # The name is claimed first, since a rename would replace a file that has it.
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    try:
        return draft.replace(path)
    except OSError:
        path.unlink()
        raise
