"""8-bit weights that a file stores beside their scales, and those whose scales were lost."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ..kernels.quantize import FP8_DTYPES
from ..util.errors import WanSprintError
from .convert import WeightSpec
from .formats import BLOCK_LAYER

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
    """A spec's `decode`."""

    scales: Tensor
    """[rows or 1, runs, 1]: one for each of the equal runs of columns in a row."""
    decode_codes: Callable[[Tensor], Tensor] | None = None

    def __call__(self, codes: Tensor) -> Tensor:
        values = self.decode_codes(codes) if self.decode_codes else codes.to(torch.float32, copy=True)
        runs = values.reshape(len(values), self.scales.shape[1], -1)
        return runs.mul_(self.scales.to(codes.device, non_blocking=codes.is_cuda)).view(values.shape)


def scale_of(name: str, table: Mapping[str, Value]) -> Value | None:
    layer, _, part = name.rpartition(".")
    return next((table[key] for scale in SCALES if part == "weight" and (key := f"{layer}.{scale}") in table), None)


def scaled_spec(name: str, tensor: Tensor, scale: Tensor | None) -> WeightSpec | None:
    """With one scale, or one for each row or run of its columns. None for any other format, such as packed codes."""
    spec = WeightSpec(name, tensor, tensor.dtype)
    if scale is None or tensor.dtype not in (*FLOATS, torch.int8):
        return spec if tensor.dtype in FLOATS else None
    if scale.itemsize == 1:
        return None
    if scale.numel() == 1 and tensor.is_floating_point() and 0 < (value := float(scale)) < math.inf:
        return replace(spec, source_scale=value)
    if not scale.isfinite().all():
        return None
    if tensor.ndim == 2 and scale.shape[::2] == (len(tensor), 1) and tensor.shape[1] % scale.shape[1] == 0:  # musubi's
        return with_row_scales(spec, scale.float())
    if scale.squeeze().shape not in ((), tensor.shape[:1]):
        return None
    if scale.numel() != len(scale.reshape(1) if scale.ndim == 0 else scale):  # one for each column
        return None
    return with_row_scales(spec, scale.float().reshape(-1, 1, 1))


def with_row_scales(spec: WeightSpec, scales: Tensor) -> WeightSpec:
    return replace(spec, decode=RowScales(scales, spec.decode))


def check_not_codes(spec: WeightSpec, model: str, way_out: str = LOST_BY_COMFYUI) -> None:
    """It reads one row. A model that was saved or merged without its scales has nothing else to tell by."""
    if not (BLOCK_LAYER.search(spec.name) and spec.source.ndim == 2) or spec.decode:
        return
    mean = float(spec.source[len(spec.source) // 2].cpu().float().abs().mean()) * spec.source_scale
    if mean > LARGEST_MEAN:
        raise WanSprintError(
            f"{model} has 8-bit codes without their scales in {spec.name}, whose values are {mean:.0f} on average. "
            + way_out
        )
