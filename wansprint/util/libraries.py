"""Libraries that may be missing or broken, their versions, and the command that installs one."""

import functools
import importlib
import importlib.metadata
import logging
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from .errors import WanSprintError, first_line
from .versions import TORCHAO, beside_torchao, torchao_fault, version_of

log = logging.getLogger(__name__)

# As in the build for ROCm on Windows.
NO_DISTRIBUTED = "torchao cannot be imported, since this torch has no torch.distributed. INT8 works without it."


class OptionalFeatures:
    """Features that rest on private parts of torch or ComfyUI, which any release may change."""

    def __init__(self) -> None:
        self.lost: dict[str, str] = {}
        """A line for the user, by feature."""

    @contextmanager
    def using(self, feature: str) -> Iterator[None]:
        """A failure inside costs this feature alone, and is logged once."""
        try:
            yield
        except Exception as error:
            if feature not in self.lost:
                self.lost[feature] = f"{feature} is off: it does not work with this version ({first_line(error)})."
                log.warning("WanSprint: %s", self.lost[feature])


features = OptionalFeatures()


def python_command() -> list[str]:
    """With this interpreter's flags. Portable ComfyUI has -s, which keeps the user's own site-packages out."""
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def pip_command(
    *requirements: str, python: str = sys.executable, flags: Iterable[str] = (), verb: str = "install"
) -> str:
    """For this interpreter, which in a portable ComfyUI is not the `python` on the PATH."""
    python = f'"{python}"' if any(c in python for c in " ()&") else python
    module = "-s -m pip" if sys.flags.no_user_site else "-m pip"
    return " ".join([python, module, verb, *flags, *(f'"{requirement}"' for requirement in requirements)])


def required(module: str, package: str | None = None) -> ModuleType:
    """One that the wheel brings and the node pack does not."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise WanSprintError(
            f"This needs {package} ({first_line(error)}). Install it: {pip_command(package)}"
        ) from None


@functools.cache
def torchao(module: str) -> ModuleType:
    """It takes seconds to import, so this waits for its first use."""
    if fault := torchao_fault():
        command = pip_command(TORCHAO, *beside_torchao())
        raise WanSprintError(f"torchao cannot be used ({fault}). Replace it: {command}")
    try:
        return importlib.import_module(f"torchao.{module}")
    except Exception as error:  # one that was built for another torch may raise anything
        if not importlib.import_module("torch").distributed.is_available():
            removal = f" Remove it, or diffusers fails too: {pip_command('torchao', verb='uninstall')}"
            raise WanSprintError(NO_DISTRIBUTED + (removal if version_of("torchao") else "")) from None
        flags = ["--force-reinstall", "--no-deps"] if version_of("torchao") else []
        command = pip_command(TORCHAO, *beside_torchao(), flags=flags)
        raise WanSprintError(f"torchao cannot be imported ({first_line(error)}). Install it: {command}") from None


def installed_versions(libraries: Iterable[str]) -> list[list[str]]:
    """For a key. None of them is imported."""
    return [[found.version for found in importlib.metadata.distributions(name=name)] for name in libraries]


def own_version() -> str:
    """As a node pack it is not installed, and as a wheel it has no project file."""
    with suppress(OSError, ValueError):
        project = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
        if found := re.search(r'^name = "wansprint"\nversion = "(.+)"', project, re.MULTILINE):
            return found[1]
    return version_of("wansprint") or "of an unknown version"
