"""Libraries that may be missing or broken, and the command that installs one."""

import importlib
import sys
from types import ModuleType

from .errors import WanSprintError, first_line

TORCHAO = "torchao>=0.17,<0.18"


def pip_command(requirement: str, python: str = sys.executable, *flags: str) -> str:
    """For this interpreter, which in a portable ComfyUI is not the `python` on the PATH."""
    python = f'"{python}"' if any(c in python for c in " ()&") else python
    return " ".join([python, "-m pip install", *flags, f'"{requirement}"'])


def required(module: str, package: str | None = None) -> ModuleType:
    """One that the wheel brings and the node pack does not."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise WanSprintError(
            f"This needs {package} ({first_line(error)}). Install it: {pip_command(package)}"
        ) from None


def torchao(module: str) -> ModuleType:
    """It takes seconds to import, so this waits for its first use."""
    try:
        return importlib.import_module(f"torchao.{module}")
    except Exception as error:  # one that was built for another torch may raise anything
        command = pip_command(TORCHAO, sys.executable, "--force-reinstall", "--no-deps")
        raise WanSprintError(f"torchao cannot be imported ({first_line(error)}). Install it: {command}") from None
