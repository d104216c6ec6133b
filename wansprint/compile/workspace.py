"""The temporary folder of one compile, and the processes that work in it. Neither may outlive it."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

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
        yield Path(folder)


def kill_tree(root: psutil.Process) -> None:
    """All that it has started, and then itself, unless it is this process."""
    family = []
    with suppress(psutil.NoSuchProcess):
        if root.pid != os.getpid():
            root.suspend()  # or it could start a compiler after the list is made
            family = [root]
        family = [*root.children(recursive=True), *family]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_strays(folder: Path) -> None:
    """The compilers of a child that was killed, which have no parent left to find them by."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder.resolve()):
                kill_tree(process)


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
