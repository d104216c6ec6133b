"""Ends a compile's processes. As a script, it outlives a killed server, and also removes the compile's folder.

A script has no package, so this imports nothing of the pack's.
"""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE_SECONDS = 10


def kill_tree(root: psutil.Process) -> None:
    family = []
    with suppress(psutil.NoSuchProcess):
        root.suspend()  # or it could start a compiler after the list is made
        family = [*root.children(recursive=True), root]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _kill_strays(folder: Path) -> bool:
    """Those that work in this folder, which may have no parent left to find them by. False if there are none."""
    found = False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder.resolve()):
                found = True
                kill_tree(process)
    return found


def main(folder: Path) -> None:
    sys.stdin.readline()  # returns when the server says so, or dies
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _kill_strays(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
