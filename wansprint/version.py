"""The release's number, which stands once, in pyproject.toml."""

import importlib.metadata
import re
from contextlib import suppress
from pathlib import Path


def own_version() -> str:
    """As a node pack it is not installed, and as a wheel it has no project file."""
    with suppress(OSError, ValueError):
        project = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
        if found := re.search(r'^name = "wansprint"\nversion = "(.+)"', project, re.MULTILINE):
            return found[1]
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("wansprint")
    return "of an unknown version"
