"""Reads weights in the formats that files and loaders hold them in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..kernels.quantize import FP8
from ..kernels.select import selector
from ..util.errors import WanSprintError
from ..util.quality import relative_error
from .format import Format, Packed, Plain
from .fp8 import FP8_DTYPES, Fp8WeightOnly
from .quantization import BLOCK_LAYER
from .spec import WeightSpec

SCALES = ("weight_scale", "scale_weight")
FLOATS = (*FP8_DTYPES, torch.float16, torch.bfloat16, torch.float32)
# A block's weights are hundredths on average, and their 8-bit codes are tens.
LARGEST_MEAN = 1.0
LOST_BY_COMFYUI = (
    "ComfyUI's loader drops the scales of a file that has no marker, as LightX2V's. WanSprint reads them if the "
    "original file goes from Load Diffusion Model straight to a WanSprint node. If the file has moved or changed since "
    "it was loaded, restart ComfyUI."
)

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class RowScales:
    """Decodes 8-bit codes that have a scale for each row, or for each equal run of columns in a row."""

    scales: Tensor
    """[rows or 1, runs, 1]"""
    decode_codes: Callable[[Tensor], Tensor] | None = None

    def __call__(self, codes: Tensor) -> Tensor:
        values = self.decode_codes(codes) if self.decode_codes else codes.to(torch.float32, copy=True)
        runs = values.reshape(len(values), self.scales.shape[1], -1)
        return runs.mul_(self.scales.to(codes.device, non_blocking=codes.is_cuda)).view(values.shape)


def scale_of(name: str, table: Mapping[str, Value]) -> Value | None:
    layer, _, part = name.rpartition(".")
    keys = (f"{layer}.{scale}" for scale in SCALES if part == "weight")
    return next((table[key] for key in keys if key in table), None)


def scaled_spec(name: str, tensor: Tensor, scale: Tensor | None) -> WeightSpec | None:
    """Describes a tensor with no scale, one scale, or one for each row or run of columns. Any other gives None."""
    spec = WeightSpec(name, tensor)
    if scale is None or tensor.dtype not in (*FLOATS, torch.int8):
        return spec if tensor.dtype in FLOATS else None
    if scale.itemsize == 1:
        return None
    if scale.numel() == 1 and tensor.is_floating_point() and 0 < float(scale) < math.inf:
        return replace(spec, source_scale=float(scale))
    if not scale.isfinite().all():
        return None
    if tensor.ndim == 2 and scale.shape[::2] == (len(tensor), 1) and tensor.shape[1] % scale.shape[1] == 0:  # musubi's
        return replace(spec, decode=RowScales(scale.float()))
    if scale.squeeze().shape not in ((), tensor.shape[:1]):
        return None
    if scale.numel() != len(scale.reshape(1) if scale.ndim == 0 else scale):  # one for each column
        return None
    return replace(spec, decode=RowScales(scale.float().reshape(-1, 1, 1)))


def kitchen_spec(name: str, tensor: Any) -> WeightSpec | None:
    """Describes one of comfy-kitchen's quantized tensors. FP8 is unwrapped, and any other decodes itself."""
    codes = tensor._qdata
    scale = torch.ones(()) if tensor._params.scale is None else tensor._params.scale
    if codes.dtype not in FP8_DTYPES or codes.shape != tensor.shape or scale.dtype.itemsize == 1:
        # The cast comes first, or ComfyUI rounds to 16 bits on the way.
        return WeightSpec(name, tensor, decode=lambda stored: stored.to(torch.float32).dequantize())
    return scaled_spec(name, codes.detach(), scale.detach())


def format_in_file(spec: WeightSpec, device: torch.device, loaded_as: torch.dtype | None = None) -> Format:
    """Returns the format that keeps a layer as small as its file, or the loader's dtype `loaded_as`, has it."""
    if spec.decode:
        return Packed(torch.float32)
    if spec.source.dtype in FP8_DTYPES or (loaded_as in FP8_DTYPES and holds_fp8(device)):
        return Fp8WeightOnly()
    return Plain(spec.source.dtype)


def holds_fp8(device: torch.device) -> bool:
    """Tells whether the device can store and expand FP8, which Apple's GPUs cannot."""

    def error() -> float:
        values = torch.tensor([-1.5, 448.0])
        return relative_error(values.to(FP8).to(device).float().cpu(), values)

    return selector.probe((holds_fp8, device), device, error, 1e-6).failure is None


def readable_on(device: torch.device, spec: WeightSpec) -> WeightSpec:
    """Gives a device without FP8 such a source as bytes, which it decodes by table."""
    if spec.source.dtype not in FP8_DTYPES or holds_fp8(device):
        return spec
    decode: Callable[[Tensor], Tensor] = partial(from_bytes, spec.source.dtype, spec.source_scale)
    if isinstance(spec.decode, RowScales):
        decode = RowScales(spec.decode.scales, decode)
    elif spec.decode:
        return spec
    return WeightSpec(spec.name, spec.source.view(torch.uint8), decode=decode)


def from_bytes(dtype: torch.dtype, source_scale: float, codes: Tensor) -> Tensor:
    table = torch.arange(256, dtype=torch.uint8).view(dtype).float() * source_scale
    return table.to(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def check_not_codes(spec: WeightSpec, model: str, way_out: str = LOST_BY_COMFYUI) -> None:
    """Refuses 8-bit codes whose scales were lost. Only their size gives them away, so it reads one row."""
    if not (BLOCK_LAYER.search(spec.name) and spec.source.ndim == 2) or spec.decode or spec.source_scale != 1:
        return
    mean = float(spec.source[len(spec.source) // 2].cpu().float().abs().mean())
    if mean > LARGEST_MEAN:
        raise WanSprintError(
            f"{model} has 8-bit codes without their scales in {spec.name}, whose values are {mean:.0f} on average. "
            + way_out
        )
