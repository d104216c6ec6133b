"""All that decides a package's content, and the cache key that follows from it."""

import functools
import json
import platform
import sys
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

from ..model.graphs import BlockConfig
from ..model.signature import Axis, Input, Signature
from .cache import installed_versions, key_of
from .options import Options

# The code that a package is made from.
SOURCES: tuple[str, ...] = (
    "model/graphs.py",
    "model/parts.py",
    "model/export.py",
    "quantize/fp8.py",
    "quantize/int8.py",
    "quantize/product.py",
    "attention/exact.py",
    "compile/worker.py",
    "compile/torch_private.py",
)
LIBRARIES = ("torchao", "triton", "triton-windows")


@dataclass(frozen=True)
class Job:
    signature: Signature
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
        facts = (self.signature, self.options, self.kernels, self.backend)
        machine = (_software(), _cpu(), _accelerator(self.device))
        return f"{self.signature.graph}-{key_of((facts, machine))}"

    def to_json(self) -> str:
        """For the child process. A pickle would name this module by the folder that ComfyUI found it in."""
        return json.dumps(astuple(self), default=str)

    @staticmethod
    def from_json(text: str) -> "Job":
        (graph, config, weights, activations), device, options, kernels, backend = json.loads(text)
        signature = Signature(graph, config and BlockConfig(*config), _inputs(weights), _inputs(activations))
        return Job(signature, torch.device(device), tuple(map(tuple, options)), tuple(kernels), backend)


def _inputs(rows: list[Any]) -> tuple[Input, ...]:
    return tuple(
        Input(name, getattr(torch, dtype.split(".")[1]), tuple(n if isinstance(n, int) else Axis(*n) for n in shape))
        for name, dtype, shape in rows
    )


@functools.cache
def _software() -> tuple[object, ...]:
    engine = Path(__file__).parent.parent
    sources = [(engine / name).read_text(encoding="utf-8") for name in SOURCES]
    versions = installed_versions(LIBRARIES)
    return (
        sources,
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
