"""The temporary folder of one compile, and the processes that work in it. Neither may outlive it."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from . import janitor
from .cache import cache_folder

NAME = re.compile(r"wansprint-(\d+)-\w{8}")


@contextmanager
def workspace() -> Iterator[Path]:
    """Inductor hands paths to the C++ compiler unquoted, so this prefers one without spaces or brackets."""
    places = [Path(tempfile.gettempdir()), cache_folder(), *([Path("/tmp")] if os.name == "posix" else [])]
    for place in places:
        _sweep(place)
    plain = (place for place in places if re.fullmatch(r"[\w./\\:~-]+", str(place)) and _is_writable(place))
    prefix = f"wansprint-{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=next(plain, None), ignore_cleanup_errors=True) as folder:
        command = [sys.executable, janitor.__file__, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
            try:
                yield Path(folder)
            finally:
                process.communicate(b"\n")


def _sweep(place: Path) -> None:
    """What a server left that was killed together with its children."""
    with suppress(OSError):
        for path in place.glob("wansprint-*"):
            if (found := NAME.fullmatch(path.name)) and not psutil.pid_exists(int(found[1])):
                shutil.rmtree(path, ignore_errors=True)


def _is_writable(place: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=place).close()
    except OSError:
        return False
    return True
