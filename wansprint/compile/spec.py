"""Any graph to compile, as data: how it is exported, how each call to it is checked, and its package's key."""

import functools
import inspect
import pickle
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.select import kernel_sources
from ..util.cache import key_of
from ..util.errors import WanSprintError
from ..util.libraries import installed_versions
from .options import BACKENDS, Options

Weights = Mapping[str, Tensor]
Graph = Callable[..., Sequence[Tensor]]
"""It is called as `graph(weights, *activations)`."""

# Every package is made from this code, beside the kernels and the graph's own module.
SOURCES = ("compile/spec.py", "compile/worker.py", "compile/torch_private.py", "util/tracing.py", "quant/format.py")
LIBRARIES = ("torchao", "triton", "triton-windows")


class Axis(NamedTuple):
    """A dynamic size: a multiple of `step`, up to `most`."""

    name: str
    most: int
    exported: int
    """Kernels are tuned at this size. A 1 would be baked in, and two equal sizes could be taken for one."""
    checked: tuple[int, int]
    """A new package is tried at both."""
    step: int = 1


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int | Axis, ...]

    @staticmethod
    def like(name: str, tensor: Tensor) -> "Input":
        return Input(name, tensor.dtype, tuple(tensor.shape))

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        return [sizes[axis.name] if isinstance(axis, Axis) else axis for axis in self.shape]


def random_input(wanted: Input, sizes: Mapping[str, int], device: torch.device) -> Tensor:
    """Makes a random input. A weight is scaled to keep its layer's result near 1."""
    values = torch.randn(wanted.shape_at(sizes), device=device)
    if wanted.name.endswith("weight"):
        values /= values[0].numel() ** 0.5
    return values.to(wanted.dtype)


def in_fp32(spec: "GraphSpec", weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
    """Runs the usual reference, which is the same graph with nothing rounded to 16 bits."""
    return spec.eager({name: t.float() for name, t in weights.items()}, *(t.float() for t in activations))


@dataclass(frozen=True)
class GraphSpec:
    """A graph to compile. A child process gets it as a pickle, so its functions must be at the top of their modules."""

    function: Callable[..., Sequence[Tensor]] = field(repr=False)
    """It is called as `function(config, weights, *activations)`."""
    config: Any
    """It must be frozen, with a repr that says all of it."""
    weights: tuple[Input, ...]
    activations: tuple[Input, ...]
    example: Callable[[Input, Mapping[str, int], torch.device], Tensor] = field(default=random_input, repr=False)
    reference: Callable[..., Sequence[Tensor]] = field(default=in_fp32, repr=False)
    """It is called as `reference(spec, weights, *activations)`, and shows how much of an error rounding explains."""
    least_rows: int = 1
    """An activation with two axes and fewer rows runs eagerly, since only the eager code can pad it."""
    backends: tuple[str, ...] = tuple(BACKENDS)
    """With any other backend the graph runs eagerly."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.weights + self.activations

    @property
    def axes(self) -> dict[Axis, tuple[int, int]]:
        """Maps each dynamic axis to the first input that has it, and its place there."""
        found: dict[Axis, tuple[int, int]] = {}
        for index, wanted in enumerate(self.inputs):
            for place, axis in enumerate(wanted.shape):
                if isinstance(axis, Axis):
                    found.setdefault(axis, (index, place))
        return found

    @property
    def export_sizes(self) -> dict[str, int]:
        return {axis.name: axis.exported for axis in self.axes}

    def eager(self, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
        return self.function(self.config, weights, *activations)

    def is_too_short(self, activations: Sequence[Tensor]) -> bool:
        return any(tensor.ndim == 2 and len(tensor) < self.least_rows for tensor in activations)

    def flatten(self, weights: Weights, activations: Sequence[Tensor]) -> list[Tensor]:
        """Lists the tensors in the order of `inputs`, as an exported graph takes them."""
        return [*(weights[wanted.name] for wanted in self.weights), *activations]

    def call_flat(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        names = [weight.name for weight in self.weights]
        return graph(dict(zip(names, tensors, strict=False)), *tensors[len(names) :])

    def check(self, tensors: Sequence[Tensor]) -> None:
        sizes: dict[Axis, int] = {}
        for wanted, tensor in zip(self.inputs, tensors, strict=True):
            where = f"{wanted.name} of the graph '{self.name}'"
            if tensor.dtype != wanted.dtype or tensor.ndim != len(wanted.shape):
                raise WanSprintError(
                    f"{where} needs {len(wanted.shape)} axes of {wanted.dtype}, not {tensor.ndim} of {tensor.dtype}."
                )
            for axis, size in zip(wanted.shape, tensor.shape, strict=True):
                if isinstance(axis, Axis) and (not 0 < size <= axis.most or size % axis.step):
                    raise WanSprintError(
                        f"{where} has {axis.name} {size}. The limit is {axis.most}, in steps of {axis.step}."
                    )
                expected = sizes.setdefault(axis, size) if isinstance(axis, Axis) else axis
                if size != expected:
                    raise WanSprintError(f"{where} is {list(tensor.shape)}, with {size} in place of {expected}.")

    def export(self, examples: Sequence[Tensor]) -> torch.export.ExportedProgram:
        """Exports the graph with its weights as inputs, and with every Axis dynamic."""
        dims = {axis: torch.export.Dim(axis.name, min=1, max=axis.most // axis.step) for axis in self.axes}
        dims = {axis: dim if axis.step == 1 else axis.step * dim for axis, dim in dims.items()}
        shapes = tuple(
            {i: dims[axis] for i, axis in enumerate(wanted.shape) if isinstance(axis, Axis)} for wanted in self.inputs
        )
        return torch.export.export(_FlatGraph(self), tuple(examples), dynamic_shapes=(shapes,), strict=False)


class _FlatGraph(torch.nn.Module):
    def __init__(self, spec: GraphSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self.spec.call_flat(self.spec.eager, *tensors)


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
        return f"{self.spec.name}-{key_of((facts, machine_key(self.device)))}"


class JobUnpickler(pickle.Unpickler):
    """Reads a job in the child process. ComfyUI has imported this package under the name of the pack's folder."""

    def find_class(self, module: str, name: str) -> Any:
        _, found, inner = module.rpartition(".wansprint.")
        return super().find_class(f"wansprint.{inner}" if found else module, name)


def machine_key(device: torch.device) -> str:
    """Identifies the machines that can run each other's packages."""
    return key_of((_software(), _cpu(), _accelerator(device)))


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
    """Describes the CPU, since packages are built with -march=native, those for a GPU too."""
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    except OSError:
        return platform.machine(), platform.processor(), torch.backends.cpu.get_cpu_capability()
    return platform.machine(), *sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))})


def _accelerator(device: torch.device) -> object:
    if device.type != "cuda":
        return device.type
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), device.index
