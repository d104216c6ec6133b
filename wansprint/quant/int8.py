"""The INT8 formats. `kernels/quantize.py` explains their rotation and their smoothing scales."""

from typing import Any

import torch
from torch import Tensor

from ..kernels import matmul, tiles
from ..kernels.quantize import INT8_MAX, SMALLEST_PEAK, Parts, group_size, rotated_rows, rotated_weight, token_rotation
from ..util.libraries import torchao
from .format import CHANNEL_DTYPE, CHECKED_ROWS, Layout, RowScaled, Shape, Weight, as_sample, some_rows
from .fused import FusedFormat, change_of, decoded
from .spec import WeightSpec

# This peak is for weights that are INT8 already. On its wider grid their values fall anywhere between two steps, so
# rounding to nearest does not pull them back, and a small LoRA keeps its strength.
OFF_GRID_MAX = 116.5
SMOOTHED_ROWS = 512
SMALLEST_SMOOTHING = 2.0**-10


class Int8WeightOnly(RowScaled):
    name = "int8"
    text = "INT8 weights, expanded for each matmul"
    dtype = torch.int8

    def round(self, weight: Tensor) -> Parts:
        library = torchao("quantization")
        quantized = library.Int8Tensor.from_hp(weight.float(), library.PerRow())
        return {"weight": quantized.qdata, "scale": quantized.scale.reshape(-1, 1)}


class Int8(FusedFormat):
    name = "int8"
    text = "INT8 weights and activations"
    dtype = torch.int8
    kernels = (
        matmul.HOPPER_INT8,
        matmul.TRITON_INT8_ON_HOPPER,
        *matmul.TRITON_INT8,
        matmul.INT_MM,
        matmul.INT8_EXPANDED,
        matmul.INT8_REFERENCE,
    )
    alignment = 128
    worst_layer_error = 0.1
    constant_names = ("rotation",)
    remembered_part = "smoothing"
    least_capability = tiles.AMPERE
    worst_fused_error = 0.02

    def layout(self, shape: Shape) -> Layout:
        return super().layout(shape) | {"smoothing": (shape[1:], CHANNEL_DTYPE)}

    def constants(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        return {"rotation": token_rotation(device, dtype)}

    def is_smoothed(self, centre: Tensor | None) -> bool:
        return True

    def round(self, weight: Tensor, smoothing: Tensor | None = None, peak: float = INT8_MAX) -> Parts:
        smoothing = _smoothing(some_rows(weight, SMOOTHED_ROWS).float()) if smoothing is None else smoothing
        values, scale = rotated_rows(weight / smoothing, peak)
        return {"weight": values, "scale": scale, "smoothing": smoothing}

    def quantize(
        self, weight: Tensor, centre: Tensor | None = None, peak: float = INT8_MAX, smoothing: Tensor | None = None
    ) -> Weight:
        parts = self.round(weight, smoothing if self.is_smoothed(centre) else _no_smoothing(weight), peak)
        return Weight(self, {**parts, **self.from_unrounded(weight, centre)})

    def dequantize(self, parts: Parts, step: int = 1) -> Tensor:
        return rotated_weight(super().dequantize(parts, step)).mul_(parts["smoothing"])

    def convert(self, spec: WeightSpec) -> Weight:
        is_convrot = _is_convrot(spec.source)
        if is_convrot and not (spec.deltas or spec.patch):
            return self._as_stored(spec.source, spec.centre)
        peak = OFF_GRID_MAX if is_convrot else INT8_MAX
        spec = decoded(spec)
        if self.can_fuse(spec):
            return self.convert_fused(spec, peak)
        return self.quantize(spec.values(), spec.centre, peak, spec.remembered)

    def convert_fused(self, spec: WeightSpec, peak: float = INT8_MAX) -> Weight:
        change = change_of(spec)
        if spec.remembered is not None:
            smoothing = spec.remembered
        elif self.is_smoothed(spec.centre):
            rows = some_rows(spec.source, SMOOTHED_ROWS).float()
            smoothing = _smoothing(rows if change is None else rows + some_rows(change, SMOOTHED_ROWS))
        else:
            smoothing = _no_smoothing(spec.source)
        return self.run_kernel(spec, change, {"smoothing": smoothing}, int8_max=peak)

    def _as_stored(self, source: Any, centre: Tensor | None) -> Weight:
        """Takes a ConvRot file's bytes as they are. They were rounded with no centre, so they get one of zeros."""
        values = source._qdata.detach()
        rows = len(values)
        scale = source._params.scale.detach().float().reshape(-1, 1).expand(rows, 1).clone()
        parts = {"weight": values, "scale": scale, "smoothing": _no_smoothing(values)}
        parts["sample"] = as_sample(self.dequantize(parts, rows // CHECKED_ROWS)[:CHECKED_ROWS])
        if centre is not None:
            parts |= {"centre": torch.zeros_like(centre), "offset": scale.new_zeros(rows)}
        return Weight(self, parts)


class ConvRot(Int8):
    """INT8 for comfy-kitchen's kernel. A layer with no centre is not smoothed, so its input needs no extra pass."""

    kernels = (matmul.KITCHEN_INT8,)

    def is_smoothed(self, centre: Tensor | None) -> bool:
        return centre is not None


def _is_convrot(source: Any) -> bool:
    """Tells whether ComfyUI's loader holds the tensor in INT8 with our rotation."""
    is_int8 = getattr(source, "_layout_cls", None) == "TensorWiseINT8Layout"
    is_rotated = is_int8 and getattr(source._params, "convrot", False)
    return is_rotated and source._params.convrot_groupsize == group_size(source.shape[1])


def _smoothing(rows: Tensor) -> Tensor:
    """Returns the columns' lengths in some of a weight's rows, with every row counting alike.

    A scale that is moved between a channel of the tokens and its column then changes nothing that is rounded.
    """
    sizes = rows.abs().add_(SMALLEST_PEAK)
    lengths = (sizes / (sizes / sizes.sum(0)).sum(1, keepdim=True)).sum(0)
    return (lengths / lengths.max()).clamp_min_(SMALLEST_SMOOTHING).to(CHANNEL_DTYPE)


def _no_smoothing(weight: Tensor) -> Tensor:
    return weight.new_ones(weight.shape[1], dtype=CHANNEL_DTYPE)
