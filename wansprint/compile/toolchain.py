"""What AOTInductor needs on this machine, checked before a child process is spent on finding out."""

import importlib.util
import os
import shutil
import sys

import torch

# The compiler that Inductor calls when CXX is unset, and how to get it.
COMPILERS = {
    "win32": ("cl", "Install Visual Studio's C++ build tools and start ComfyUI from their prompt"),
    "darwin": ("clang++", "Run `xcode-select --install`"),
}
OTHERWISE = ("g++", "Install g++")


def missing_tool(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"WanSprint compiles for CUDA and the CPU, not for {device.type}."
    default, advice = COMPILERS.get(sys.platform, OTHERWISE)
    compiler = os.environ.get("CXX") or default
    if shutil.which(compiler) is None:
        return f"the C++ compiler '{compiler}' was not found. {advice}, or set CXX."
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return f"Triton is missing. Install {'triton-windows' if sys.platform == 'win32' else 'triton'}."
    return None
