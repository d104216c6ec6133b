"""Manages the cache folder, which holds compiled packages, the causes of failed builds, and autotuning results.

A package is named `<key>-<checksum><suffix>`, so one rename publishes both the file and its checksum. Several servers
may share the folder, and it may hold users' own files, so only names that match our patterns are ever removed.
"""

import hashlib
import logging
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .errors import WanSprintError
from .libraries import required

log = logging.getLogger(__name__)

PACKAGE = re.compile(r"[a-z_]+(-[0-9a-f]{16}){2}\.(pt2|jit)")
PARTIAL = re.compile(r"[a-z_]+-[0-9a-f]{16}\.[0-9a-f]+\.partial")
TIMING = re.compile(r"timing-[0-9a-f]{16}\.txt")
FAILURE = re.compile(r"failure-[0-9a-f]{16}\.txt")
# Copying a package takes milliseconds, so a partial file older than this was left by a server that was killed.
PARTIAL_SECONDS = 60
DEFAULT_MIB = 512


def cache_folder() -> Path:
    if os.environ.get("WANSPRINT_CACHE"):
        return Path(os.environ["WANSPRINT_CACHE"]).expanduser().absolute()
    # platformdirs ignores LOCALAPPDATA, and follows XDG_CACHE_HOME on macOS. Either would move a user's cache.
    if sys.platform == "win32" and os.environ.get("LOCALAPPDATA"):
        return Path(os.environ["LOCALAPPDATA"], "wansprint")
    if sys.platform == "darwin" and os.environ.get("XDG_CACHE_HOME"):
        return Path.home() / "Library/Caches/wansprint"
    return required("platformdirs").user_cache_path("wansprint", appauthor=False, opinion=False)


def size_limit() -> int:
    """Returns how many bytes of packages the cache may hold."""
    text = os.environ.get("WANSPRINT_CACHE_MIB", "").strip() or str(DEFAULT_MIB)
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise WanSprintError(f"WANSPRINT_CACHE_MIB must be a whole number, such as {DEFAULT_MIB}, not {text[:40]!r}.")
    return int(text) << 20


def key_of(facts: object) -> str:
    """Hashes the repr of `facts` into 16 hexadecimal digits."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def stored(pattern: re.Pattern[str] = PACKAGE) -> dict[Path, os.stat_result]:
    """Lists the cache's files whose names match `pattern`, sorted by name."""
    found = {}
    with suppress(OSError):
        for path in sorted(cache_folder().iterdir()):
            with suppress(OSError):  # Another server may have just removed the file.
                if pattern.fullmatch(path.name):
                    found[path] = path.stat()
    return found


def find_package(key: str) -> Path | None:
    """Returns the package with this key, if it is intact. A damaged one is removed, so that it is built again."""
    for path, stat in stored().items():
        if not path.name.startswith(f"{key}-"):
            continue
        with suppress(OSError):
            if path.name == _package_name(key, path):
                with suppress(OSError):  # `trim` needs the access time, which many file systems do not record.
                    os.utime(path, ns=(time.time_ns(), stat.st_mtime_ns))
                return path
            discard(path, "is damaged")
    return None


def discard(path: Path, fault: str) -> None:
    log.warning("WanSprint: the cached package %s %s, and is built again.", path.name, fault)
    _try_remove(path)


def store_package(key: str, built: Path) -> Path:
    """Copies a built package into the cache, unless another server was quicker. Raises OSError if it cannot."""
    existing = find_package(key)
    if existing:
        return existing
    cache_folder().mkdir(parents=True, exist_ok=True)
    partial = cache_folder() / f"{key}.{secrets.token_hex(4)}.partial"
    path = cache_folder() / _package_name(key, built)
    try:
        shutil.copyfile(built, partial)
        partial.replace(path)
    finally:
        _try_remove(partial)
    # Two servers may have stored a package at the same moment. Both keep the first by name.
    first, *duplicates = sorted({path, *(other for other in stored() if other.name.startswith(f"{key}-"))})
    for duplicate in duplicates:
        _try_remove(duplicate)
    return first


def adopt_package(name: str, content: bytes) -> None:
    """Stores another worker's package in place of this machine's own, whose last bits may differ."""
    if not PACKAGE.fullmatch(name):
        raise WanSprintError(f"{name!r} is no package's name.")
    key = name.rpartition("-")[0]
    own = find_package(key)
    if own and own.name != name:
        _try_remove(own)
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):  # Then this machine compiles for itself.
        Path(folder, name).write_bytes(content)
        store_package(key, Path(folder, name))


def store_failure(facts: object, cause: str) -> None:
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        (cache_folder() / f"failure-{key_of(facts)}.txt").write_text(cause, encoding="utf-8")


def find_failure(facts: object) -> str | None:
    with suppress(OSError, ValueError):
        return (cache_folder() / f"failure-{key_of(facts)}.txt").read_text(encoding="utf-8")
    return None


def trim(keep: Iterable[str]) -> None:
    """Evicts the least recently used packages down to the size limit, except those with a key in `keep`."""
    packages = stored()
    kept_keys = tuple(keep)
    excess = sum(stat.st_size for stat in packages.values()) - size_limit()
    for path, stat in stored(PARTIAL).items():
        if time.time() - stat.st_mtime > PARTIAL_SECONDS:
            _try_remove(path)
    for path in sorted(packages, key=lambda path: packages[path].st_atime):
        if excess > 0 and not path.name.startswith(kept_keys):
            excess -= packages[path].st_size
            _try_remove(path)


def clear(*patterns: re.Pattern[str]) -> list[int]:
    """Removes the files that match any of the patterns, and returns the size of each."""
    files = {path: stat for pattern in patterns for path, stat in stored(pattern).items()}
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise WanSprintError(f"{path} cannot be removed: {error.strerror}.") from None
    return [stat.st_size for stat in files.values()]


def _try_remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _package_name(key: str, path: Path) -> str:
    return f"{key}-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}{path.suffix}"


def why_unwritable() -> str | None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder(), buffering=0) as file:
            file.write(b"test")  # A full disk still takes an empty file.
    except OSError as error:
        return f"not writable ({error.strerror})"
    return None
