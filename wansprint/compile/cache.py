"""Packages on disk, as `<key>-<checksum>.pt2`. With the checksum in the name, one rename publishes both."""

import hashlib
import importlib.metadata
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("WANSPRINT_CACHE"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local"
    elif sys.platform == "darwin":
        base = Path.home() / "Library" / "Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "wansprint"


def key_of(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def installed_versions(libraries: Iterable[str]) -> list[list[str]]:
    """For a key. None of them is imported."""
    return [[found.version for found in importlib.metadata.distributions(name=name)] for name in libraries]


def find_package(key: str) -> Path | None:
    """An intact package. A damaged one is removed, to be built again."""
    for path in sorted(cache_folder().glob(f"{key}-*.pt2")):
        with suppress(OSError):
            if path.name == _name(key, path):
                return path
            log.warning("WanSprint: the cached package %s is damaged, and is built again.", path.name)
            path.unlink()
    return None


def check_writable() -> None:
    """Raises OSError now, and not after a minute of compiling."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=cache_folder()).close()


def store_package(key: str, built: Path) -> None:
    partial = cache_folder() / f"{key}.{os.getpid()}.partial"
    try:
        shutil.copyfile(built, partial)
        partial.replace(cache_folder() / _name(key, built))
    finally:
        partial.unlink(missing_ok=True)


def _name(key: str, path: Path) -> str:
    return f"{key}-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.pt2"
