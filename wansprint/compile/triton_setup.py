"""Whether Triton works here, and if not, the command that would mend it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import first_line
from ..libraries import pip_command

# Each torch is made for one Triton.
TRITONS = {(2, 8): 4, (2, 9): 5, (2, 10): 6, (2, 11): 6, (2, 12): 7, (2, 13): 7, (2, 14): 8}
# The makers of triton-windows publish `include` and `libs` for each Python. Only the minor version has to match.
HEADERS = "https://github.com/woct0rdho/triton-windows/releases/download/v3.0.0-windows.post1"
HEADER_VERSIONS = {(3, 10): "3.10.11", (3, 11): "3.11.9", (3, 12): "3.12.7", (3, 13): "3.13.2"}

_working: set[torch.device] = set()


@dataclass(frozen=True)
class Lack:
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        """No full stop follows a remedy, which may end in a command."""
        return f"{self.cause}. {self.remedy}".strip()


@dataclass(frozen=True)
class Interpreter:
    platform: str
    executable: str
    version: tuple[int, int]
    include: Path
    torch: tuple[int, int]
    rocm: bool
    has_triton: bool

    @staticmethod
    def this() -> "Interpreter":
        major, minor = map(int, torch.__version__.split(".")[:2])
        include, has_triton = Path(sysconfig.get_paths()["include"]), importlib.util.find_spec("triton") is not None
        python, rocm = sys.version_info[:2], bool(torch.version.hip)
        return Interpreter(sys.platform, sys.executable, python, include, (major, minor), rocm, has_triton)


def triton_lack(device: torch.device) -> Lack | None:
    """Runs a kernel. A failure is not remembered, so that a mended machine needs no restart."""
    if device in _working:
        return None
    interpreter = Interpreter.this()
    lacks = setup_lacks(interpreter)
    if not interpreter.has_triton:
        return lacks[0]
    try:
        from .kernels.trial import doubles

        failure = None if doubles(device) else "it gives wrong numbers"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # one that does not fit this machine may raise anything
        failure = first_line(error)
    if failure is None:
        _working.add(device)
        return None
    return lacks[0] if lacks else Lack(f"Triton does not work ({failure})", _install(interpreter, "--force-reinstall"))


def setup_lacks(interpreter: Interpreter) -> list[Lack]:
    """What can be told without running it, in the order in which to mend it."""
    lacks = [] if interpreter.has_triton else [Lack("Triton is not installed", _install(interpreter))]
    has_header = (interpreter.include / "Python.h").is_file()
    if interpreter.platform == "win32":
        library = interpreter.include.parent / "libs" / "python{}{}.lib".format(*interpreter.version)
        if not (has_header and library.is_file()):
            cause = "this Python lacks the folders include and libs, which Triton needs"
            lacks.append(Lack(cause, _fetch_headers(interpreter)))
        return lacks  # triton-windows brings its own C compiler
    if not has_header:
        package = "python{}.{}-dev".format(*interpreter.version)
        lacks.append(Lack("Triton needs Python's headers", f"On Debian and Ubuntu: sudo apt install {package}"))
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        lacks.append(Lack("Triton needs a C compiler", "On Debian and Ubuntu: sudo apt install gcc"))
    return lacks


def _install(interpreter: Interpreter, *flags: str) -> str:
    if interpreter.rocm and interpreter.platform != "win32":
        return "Install torch for ROCm again, which brings its own Triton"
    name, minor = "triton-windows" if interpreter.platform == "win32" else "triton", TRITONS.get(interpreter.torch)
    requirement = f"{name}>=3.{minor},<3.{minor + 1}" if minor else name
    return f"Run: {pip_command(requirement, interpreter.executable, *flags)}"


def _fetch_headers(interpreter: Interpreter) -> str:
    folder, version = interpreter.include.parent, HEADER_VERSIONS.get(interpreter.version)
    if version is None:
        return "Copy both from a full installation of Python {}.{} into {}".format(*interpreter.version, folder)
    return f'Run in cmd: curl -L -o h.zip {HEADERS}/python_{version}_include_libs.zip && tar -xf h.zip -C "{folder}"'
