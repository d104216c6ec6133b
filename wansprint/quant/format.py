"""What every format of a weight has to offer. A new format is one subclass of `Format`, and one row in `table.py`."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..kernels.matmul import MatmulKernel
from ..kernels.quantize import Parts
from .spec import WeightSpec

Shape = tuple[int, ...]
Layout = dict[str, tuple[Shape, torch.dtype]]
"""The shape and dtype of each of a weight's tensors, by name. The one that holds its values is called `weight`."""

CHANNEL_DTYPE = torch.bfloat16
"""The dtype of centres and smoothing scales. Its values are exact in fp16 too, so every model sees the same ones."""
CHECKED_ROWS = 16


@dataclass(frozen=True, eq=False)
class Weight:
    """A converted weight, as named tensors in a format."""

    format: "Format"
    parts: Parts
    error: float | None = None
    """The relative error of its rounding, where the format measures that."""

    @property
    def values(self) -> Tensor:
        return self.parts["weight"]

    def dequantize(self, step: int = 1) -> Tensor:
        """Returns every `step`-th row in fp32."""
        return self.format.dequantize(self.parts, step)

    def named(self, layer: str) -> dict[str, Tensor]:
        """Returns the tensors under the names that a block's graphs read, such as `ffn.0.scale`."""
        return {f"{layer}.{name}": tensor for name, tensor in self.parts.items()}

    def copy_(self, other: "Weight") -> "Weight":
        for name, tensor in self.parts.items():
            tensor.copy_(other.parts[name])
        return self


@dataclass(frozen=True)
class Format(ABC):
    name: ClassVar[str]
    """The name that users choose it by. Variants of one format share it."""
    text: ClassVar[str]
    kernels: ClassVar[Sequence[MatmulKernel]] = ()
    """The kernels that multiply it with a rounded input, the most accurate first. With none, it is expanded first."""
    alignment: ClassVar[int] = 1
    """Both sides of a weight must be multiples of this."""
    scaling: ClassVar[str] = "row"
    worst_probe_error: ClassVar[float] = 0.1
    """Above this relative error a kernel is broken, and not merely lossy."""
    worst_layer_error: ClassVar[float | None] = None
    """A block with a layer above this error runs in 16 bits. With None, layers are neither checked nor centred.

    It is about 2.5 times what the format costs a sound layer whose result hardly varies, and 5 times the usual cost.
    """
    shares_input: ClassVar[bool] = False
    """Whether layers that take the same input can also take the same rounding of it."""
    constant_names: ClassVar[Sequence[str]] = ()
    remembered_part: ClassVar[str | None] = None
    """The name of a small vector that takes many launches to compute. `convert` may be given an earlier one."""
    is_packed: ClassVar[bool] = False
    """Whether the weight stays as the file has it, and is decoded for each matmul."""
    work_bytes: ClassVar[int] = 16
    """The temporary bytes that converting takes for each value."""

    @abstractmethod
    def layout(self, shape: Shape) -> Layout:
        """Describes the tensors that `round` returns for a weight of this shape."""

    @abstractmethod
    def round(self, weight: Tensor) -> Parts:
        """Rounds a weight [rows, columns] to nearest."""

    @abstractmethod
    def dequantize(self, parts: Parts, step: int = 1) -> Tensor:
        """Returns every `step`-th row in fp32."""

    def quantize(self, weight: Tensor, centre: Tensor | None = None) -> Weight:
        return Weight(self, {**self.round(weight), **self.from_unrounded(weight, centre)})

    def convert(self, spec: WeightSpec) -> Weight:
        """Adds the LoRAs in fp32 and rounds once, on the spec's device. The result may be the source itself."""
        return self.quantize(spec.values(), spec.centre)

    def from_unrounded(self, weight: Tensor, centre: Tensor | None, unit: float = 1) -> dict[str, Tensor]:
        """Makes the tensors that need the unrounded weight, which is given in multiples of `unit`.

        `offset` is its product with the centre, and joins the bias. `sample` is a few rows to check the layer against.
        """
        parts = {}
        if self.worst_layer_error:
            parts["sample"] = as_sample(checked_rows(weight).float() * unit)
        if centre is not None:
            parts["centre"] = centre
            parts["offset"] = (weight.float() @ centre.float()) * unit
        return parts

    def full_layout(self, shape: Shape, centred: bool) -> Layout:
        layout = self.layout(shape)
        if centred:
            layout |= {"centre": (shape[1:], CHANNEL_DTYPE), "offset": (shape[:1], torch.float32)}
        if self.worst_layer_error:
            layout["sample"] = ((CHECKED_ROWS, shape[1]), torch.float16)
        return layout

    def empty(self, shape: Shape, device: torch.device | str, centred: bool = False) -> Weight:
        layout = self.full_layout(shape, centred).items()
        return Weight(self, {name: torch.empty(size, dtype=dtype, device=device) for name, (size, dtype) in layout})

    def size(self, shape: Shape, centred: bool = False) -> int:
        return sum(math.prod(size) * dtype.itemsize for size, dtype in self.full_layout(shape, centred).values())

    def size_in_matmul(self, shape: Shape, dtype: torch.dtype) -> int:
        """Returns the bytes of the weight and of its `operand` together."""
        return self.size(shape) + (0 if self.kernels else math.prod(shape) * dtype.itemsize)

    def operand(self, weight: Weight, dtype: torch.dtype) -> Weight:
        """Returns the weight as a matmul in a model of this dtype takes it."""
        return weight if self.kernels else Weight(Plain(dtype), {"weight": self.expand(weight.parts, dtype)})

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return self.dequantize(parts).to(dtype)

    def constants(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns the tensors that its kernels need, and that all layers share, under `constant_names`."""
        return {}

    def parts_in(self, weights: Mapping[str, Tensor], layer: str) -> Parts:
        """Picks one layer's tensors, and the constants, out of a block's weights."""
        parts = {name: weights[f"{layer}.{name}"] for name in _part_names(self) if f"{layer}.{name}" in weights}
        return parts | {name: weights[name] for name in self.constant_names}

    def example(self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Makes a random one of its tensors, to check compiled code with. It keeps the layer's result near 1."""
        if name in ("centre", "offset"):  # a random offset would not fit its weight and centre
            return torch.zeros(shape, dtype=dtype, device=device)
        values = torch.randn(shape, device=device)
        if name != "weight":
            return (0.01 + 0.005 * values.abs()).to(dtype)
        return (values if dtype.is_floating_point else (values * 32).round().clamp(-127, 127)).to(dtype)

    @property
    def label(self) -> str:
        """What a profile's title calls it."""
        return self.text

    def attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype for self-attention in a block of this format."""
        return dtype

    def with_dtype(self, dtype: torch.dtype) -> "Format":
        """Returns this format for a model that computes in `dtype`."""
        return self


@dataclass(frozen=True)
class Plain(Format):
    dtype: torch.dtype

    name = text = "plain"
    work_bytes = 6

    def layout(self, shape: Shape) -> Layout:
        return {"weight": (shape, self.dtype)}

    def round(self, weight: Tensor) -> Parts:
        return {"weight": weight.to(self.dtype)}

    def dequantize(self, parts: Parts, step: int = 1) -> Tensor:
        return parts["weight"][::step].float()

    def convert(self, spec: WeightSpec) -> Weight:
        return self.quantize(spec.source if spec.is_untouched and spec.source_scale == 1 else spec.values())

    def size_in_matmul(self, shape: Shape, dtype: torch.dtype) -> int:
        return self.size(shape)

    def operand(self, weight: Weight, dtype: torch.dtype) -> Weight:
        return weight

    @property
    def label(self) -> str:
        return self.text if self.is_packed else str(self.dtype).removeprefix("torch.")

    def with_dtype(self, dtype: torch.dtype) -> Format:
        return type(self)(dtype)


class Packed(Plain):
    text = "the file's own format, as in GGUF, decoded and fused for each matmul"
    is_packed = True
    work_bytes = 16


class RowScaled(Format):
    """The base of the formats with one 8-bit value for each weight, and one fp32 scale for each row."""

    dtype: ClassVar[torch.dtype]

    def layout(self, shape: Shape) -> Layout:
        return {"weight": (shape, self.dtype), "scale": ((shape[0], 1), torch.float32)}

    def dequantize(self, parts: Parts, step: int = 1) -> Tensor:
        return parts["weight"][::step].float().mul_(parts["scale"][::step])

    def expand(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        # The scale stays fp32, since in fp16 it is often subnormal.
        return parts["weight"].to(dtype).mul_(parts["scale"])


@functools.cache
def _part_names(format: Format) -> list[str]:
    return list(format.full_layout((format.alignment, format.alignment), centred=True))


def some_rows(weight: Tensor, count: int) -> Tensor:
    """Returns at least `count` evenly spread rows, as a view."""
    return weight[:: len(weight) // count or 1]


def checked_rows(tensor: Tensor) -> Tensor:
    return some_rows(tensor, CHECKED_ROWS)[:CHECKED_ROWS]


def as_sample(rows: Tensor) -> Tensor:
    return rows.to(torch.float16, memory_format=torch.contiguous_format, copy=True)
