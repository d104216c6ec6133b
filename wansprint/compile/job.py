"""All that decides a package's content, and the cache key that follows from it."""

import functools
import inspect
import pickle
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..kernels.select import kernel_sources
from ..util.cache import key_of
from ..util.libraries import installed_versions
from .options import Options
from .spec import GraphSpec

# The code that every package is made from, beside the kernels and the graph's own module.
SOURCES = ("compile/spec.py", "compile/worker.py", "compile/torch_private.py", "util/tracing.py")
LIBRARIES = ("torchao", "triton", "triton-windows")


@dataclass(frozen=True)
class Job:
    spec: GraphSpec
    device: torch.device
    options: Options
    kernels: tuple[str, ...]
    """SDPA's kernels for cross-attention, the preferred one first."""
    backend: str

    @property
    def suffix(self) -> str:
        return ".pt2" if self.backend == "aoti" else ".jit"

    @functools.cached_property
    def key(self) -> str:
        source = Path(inspect.getfile(self.spec.function)).read_text(encoding="utf-8")
        facts = (self.spec, source, self.options, self.kernels, self.backend)
        machine = (_software(), _cpu(), _accelerator(self.device))
        return f"{self.spec.name}-{key_of((facts, machine))}"


class JobUnpickler(pickle.Unpickler):
    """For the child process. ComfyUI has imported this package under the name of the folder that it found it in."""

    def find_class(self, module: str, name: str) -> Any:
        _, found, inner = module.rpartition(".wansprint.")
        return super().find_class(f"wansprint.{inner}" if found else module, name)


@functools.cache
def _software() -> tuple[object, ...]:
    engine = Path(__file__).parent.parent
    sources = [(engine / name).read_text(encoding="utf-8") for name in SOURCES]
    versions = installed_versions(LIBRARIES)
    return (
        sources,
        kernel_sources(),
        versions,
        torch.__version__,
        torch.version.cuda,
        platform.system(),
        platform.libc_ver(),
        sys.version_info[:2],
    )


@functools.cache
def _cpu() -> tuple[str, ...]:
    """Packages are built with -march=native, those for a GPU too."""
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    except OSError:
        return platform.machine(), platform.processor(), torch.backends.cpu.get_cpu_capability()
    return platform.machine(), *sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})


def _accelerator(device: torch.device) -> object:
    if device.type != "cuda":
        return device.type
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), device.index
