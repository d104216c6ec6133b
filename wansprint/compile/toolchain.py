"""What each rung needs on this machine, and how to get it. Checked before a child process is spent on finding out."""

import os
import shutil
import sys
from pathlib import Path

import torch

from .triton_setup import Lack, triton_lack

# The compiler that Inductor calls when CXX is unset, and how to get it.
COMPILERS = {
    "win32": ("cl", "Install Visual Studio's C++ build tools, and start ComfyUI from their prompt"),
    "darwin": ("clang++", "Run: xcode-select --install"),
}
OTHERWISE = ("g++", "Install g++. On Debian and Ubuntu: sudo apt install g++")


def lack_for(backend: str, device: torch.device) -> Lack | None:
    """On a GPU, `jit` needs only Triton."""
    if device.type not in ("cpu", "cuda"):
        return Lack(f"Inductor is used on CUDA, ROCm and the CPU, not on {device.type}")
    if device.type == "cpu":
        return compiler_lack()
    return triton_lack(device) or ((compiler_lack() or toolkit_lack()) if backend == "aoti" else None)


def compiler_name() -> str:
    return os.environ.get("CXX") or COMPILERS.get(sys.platform, OTHERWISE)[0]


def compiler_lack() -> Lack | None:
    if shutil.which(compiler_name()):
        return None
    usual, remedy = COMPILERS.get(sys.platform, OTHERWISE)
    remedy = remedy if compiler_name() == usual else "Correct CXX, or unset it"
    return Lack(f"the C++ compiler '{compiler_name()}' was not found", remedy)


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


def toolkit_lack() -> Lack | None:
    if toolkit_folder():
        return None
    if torch.version.hip:
        return Lack("ROCm's headers were not found", "Install ROCm, and set ROCM_HOME to its folder")
    return Lack(
        "the CUDA toolkit was not found", f"Install version {torch.version.cuda}, and set CUDA_HOME to its folder"
    )
