"""What each backend needs on this machine, and the command that gets it. Checked before a child process is started."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..kernels.triton_trial import triton_failure
from ..util.errors import first_line, may_pass
from ..util.libraries import pip_command
from ..util.versions import release_of

# Each torch is made for one Triton. This is for builds whose metadata does not name it.
TRITONS: dict[tuple[int, ...], tuple[int, int]] = {
    (2, 8): (3, 4),
    (2, 9): (3, 5),
    (2, 10): (3, 6),
    (2, 11): (3, 6),
    (2, 12): (3, 7),
    (2, 13): (3, 7),
    (2, 14): (3, 8),
    (2, 15): (3, 9),
    (2, 16): (3, 9),
}
TRITON_REQUIREMENT = re.compile(r"triton\s*\(?[=~]=(\d+)\.(\d+)")
# Python's makers publish every release for Windows here, as a zip that has `include` and `libs` under `tools`.
PYTHON_RELEASES = "https://www.nuget.org/api/v2/package/python"


# The compiler that Inductor calls when CXX is unset, and how to get it.
COMPILERS = {
    "win32": ("cl", "Install Visual Studio's C++ build tools, and start ComfyUI from their x64 Native Tools prompt"),
    "darwin": ("clang++", "Run: xcode-select --install"),
}
OTHERWISE = ("g++", "Install g++. On Debian and Ubuntu: sudo apt install g++")
# A cl that is on the PATH without its prompt finds no header, and that of the usual prompt builds for 32 bits.
TRIAL_SOURCE = '#include <cstdio>\nstatic_assert(sizeof(void*) == 8, "it builds for 32 bits");\nint main() {}\n'
TRIAL_SECONDS = 60
# As gcc and clang write it, or as MSVC's compiler, linker and driver do in any language. Their warnings begin with 4.
ERROR_LINE = re.compile(r"(?:^|\s)error: |\b(?:C[1237]\d{3}|LNK[12]\d{3}|D8\d{3}) ?:")


@dataclass(frozen=True)
class MissingTool:
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        """No full stop follows a remedy, which may end in a command."""
        return f"{self.cause}. {self.remedy}".strip()


@dataclass(frozen=True)
class Interpreter:
    platform: str
    executable: str
    version: tuple[int, int, int]
    include: Path
    wanted_triton: tuple[int, int] | None
    """The release that its torch is made for, if that is known."""
    rocm: bool
    has_triton: bool

    @staticmethod
    def this() -> "Interpreter":
        include = Path(sysconfig.get_paths()["include"])
        wanted = triton_in_metadata() or TRITONS.get(release_of("torch"))
        has_triton = importlib.util.find_spec("triton") is not None
        return Interpreter(
            sys.platform, sys.executable, sys.version_info[:3], include, wanted, bool(torch.version.hip), has_triton
        )


@functools.cache
def triton_in_metadata() -> tuple[int, int] | None:
    """Gives the Triton that torch requires on Linux. PyPI's builds for Windows name it too."""
    for line in (line for found in importlib.metadata.distributions(name="torch") for line in found.requires or ()):
        if named := TRITON_REQUIREMENT.match(line):
            return int(named[1]), int(named[2])
    return None


def missing_triton(device: torch.device) -> MissingTool | None:
    interpreter = Interpreter.this()
    missing_tools = missing_for_triton(interpreter)
    if not interpreter.has_triton:
        return missing_tools[0]
    if (failure := triton_failure(device)) is None:
        return None
    reinstall = MissingTool(f"Triton does not work ({failure})", _install(interpreter, "--force-reinstall"))
    return next(iter(missing_tools), reinstall)


def missing_for_triton(interpreter: Interpreter) -> list[MissingTool]:
    """What can be told without running it, in the order in which to mend it."""
    missing_tools = [] if interpreter.has_triton else [MissingTool("Triton is not installed", _install(interpreter))]
    has_header = (interpreter.include / "Python.h").is_file()
    if interpreter.platform == "win32":
        library = interpreter.include.parent / "libs" / "python{}{}.lib".format(*interpreter.version)
        if not (has_header and library.is_file()):
            cause = "this Python lacks the folders include and libs, which Triton needs"
            missing_tools.append(MissingTool(cause, _fetch_headers(interpreter)))
        return missing_tools  # triton-windows brings its own C compiler
    if not has_header:
        package = "python{}.{}-dev".format(*interpreter.version)
        missing_tools.append(
            MissingTool("Triton needs Python's headers", f"On Debian and Ubuntu: sudo apt install {package}")
        )
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        missing_tools.append(MissingTool("Triton needs a C compiler", "On Debian and Ubuntu: sudo apt install gcc"))
    return missing_tools


def _install(interpreter: Interpreter, *flags: str) -> str:
    if interpreter.rocm and interpreter.platform != "win32":
        return "Install torch for ROCm again, which brings its own Triton"
    requirement = "triton-windows" if interpreter.platform == "win32" else "triton"
    if interpreter.wanted_triton:
        # There is no lower bound, since triton-windows follows a new Triton only after some time.
        major, minor = interpreter.wanted_triton
        requirement += f"<{major}.{minor + 1}"
    return f"Run: {pip_command(requirement, python=interpreter.executable, flags=flags)}"


def _fetch_headers(interpreter: Interpreter) -> str:
    release = "{}/{}.{}.{}".format(PYTHON_RELEASES, *interpreter.version)
    unpack = f'tar -xf python.zip -C "{interpreter.include.parent}" --strip-components=1 tools/include tools/libs'
    return f"Run in cmd: curl -fL -o python.zip {release} && {unpack}"


def missing_tool(backend: str, device: torch.device) -> MissingTool | None:
    """On a GPU, `jit` needs only Triton."""
    if device.type not in ("cpu", "cuda"):
        return MissingTool(f"Inductor is used on CUDA, ROCm and the CPU, not on {device.type}")
    if device.type == "cpu":
        return missing_compiler()
    return missing_triton(device) or ((missing_compiler() or missing_toolkit()) if backend == "aoti" else None)


def compiler_name() -> str:
    return os.environ.get("CXX") or COMPILERS.get(sys.platform, OTHERWISE)[0]


def missing_compiler() -> MissingTool | None:
    usual, remedy = COMPILERS.get(sys.platform, OTHERWISE)
    remedy = remedy if compiler_name() == usual else "Correct CXX, or unset it"
    if (path := shutil.which(compiler_name())) is None:
        return MissingTool(f"the C++ compiler '{compiler_name()}' was not found", remedy)
    with suppress(OSError):  # of the temporary folder, which the build reports
        if (failure := _compiler_failure(path)) and may_pass(failure):
            _compiler_failure.cache_clear()
        elif failure:
            return MissingTool(f"the C++ compiler '{compiler_name()}' does not work ({failure})", remedy)
    return None


@functools.cache
def _compiler_failure(compiler: str) -> str | None:
    """Builds the smallest program, which every compiler does with the same command."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "trial.cpp").write_text(TRIAL_SOURCE)
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            command = [str(Path(compiler).absolute()), "trial.cpp"]
            done = subprocess.run(command, cwd=folder, timeout=TRIAL_SECONDS, errors="replace", **pipes)
        except (OSError, subprocess.TimeoutExpired) as error:
            return first_line(error)
        if done.returncode == 0 and len(list(Path(folder).iterdir())) > 1:
            return None
    return compiler_error(done.stdout) or "it builds no program"


def compiler_error(output: str) -> str | None:
    """From a C++ compiler's page of output, the line that matters."""
    return next((line.strip()[-300:] for line in output.splitlines() if ERROR_LINE.search(line)), None)


def toolchain_facts() -> tuple[object, ...]:
    """They change with most that users do to mend a build."""
    compiler = shutil.which(compiler_name())
    has_header = (Interpreter.this().include / "Python.h").is_file()
    variables = [os.environ.get(name) for name in ("INCLUDE", "LIB", "CPATH", "LIBRARY_PATH")]
    return compiler, compiler and Path(compiler).stat().st_mtime_ns, toolkit_folder(), has_header, variables


def toolkit_folder() -> Path | None:
    """Where torch looks for it. Importing the module that knows takes a second."""
    variables, program, usual, header = (
        (("ROCM_HOME", "ROCM_PATH"), "hipcc", "/opt/rocm", "hip/hip_runtime.h")
        if torch.version.hip
        else (("CUDA_HOME", "CUDA_PATH"), "nvcc", "/usr/local/cuda", "cuda_runtime.h")
    )
    on_path = shutil.which(program)
    folder = Path(next(filter(None, map(os.environ.get, variables)), Path(on_path).parents[1] if on_path else usual))
    return folder if any(folder.glob(f"include/{header}")) or any(folder.glob(f"targets/*/include/{header}")) else None


def missing_toolkit() -> MissingTool | None:
    if toolkit_folder():
        return None
    if torch.version.hip:
        return MissingTool("ROCm's headers were not found", "Install ROCm, and set ROCM_HOME to its folder")
    return MissingTool(
        "the CUDA toolkit was not found", f"Install version {torch.version.cuda}, and set CUDA_HOME to its folder"
    )
