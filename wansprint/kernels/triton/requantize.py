"""Adds a change to a weight and rounds it to 8 bits, in one pass with a row in each program's registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import quantize
from ..quantize import FP8, Parts
from .launch import Launch
from .quantize import padded_length, peak_of, rotated, to_int8

FP8_MAX = tl.constexpr(quantize.FP8_MAX)
DROPPED_BITS = tl.constexpr(quantize.DROPPED_BITS)


def requantize(
    source: Tensor,
    change: Tensor | None,
    source_scale: float,
    result: Parts,
    stochastic: Tensor | None = None,
    seed: int = 0,
    int8_max: float = quantize.INT8_MAX,
) -> Launch:
    """Prepares the launch that fills the `weight`, `scale`, `offset` and `sample` of `result`, in FP8 or INT8.

    It reads the `smoothing` and `centre` of `result`. `stochastic` is a bool on the device that picks FP8's rounding.
    """
    rows, columns = source.shape
    source = source.contiguous().view(torch.uint8) if source.dtype == FP8 else source.contiguous()
    parts = [result.get(name) for name in ("weight", "scale", "smoothing", "centre", "offset", "sample")]
    sampled = len(result["sample"]) if "sample" in result else 1
    length = padded_length(columns)
    sizes = rows // sampled or 1, columns, sampled, length, quantize.group_size(columns)
    arguments = (source, change, stochastic, *parts, source_scale, float(int8_max), seed >> 1, *sizes)
    return Launch(_requantize, (rows,), arguments, {"num_warps": max(1, min(16, length // 512))})


@triton.jit
def _from_e4m3(qdata: tl.tensor) -> tl.tensor:
    """Decodes FP8 by hand, since Triton has none on RTX 30. The bits make an fp16 number 256 times too small."""
    bits = qdata.to(tl.uint16)
    values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), values.to(tl.float32) * 256)


@triton.jit
def _noise(places: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Draws random bits with MurmurHash3's final mix. Philox would take longer than all the rest of the kernel."""
    h = places.to(tl.uint32) ^ seed.to(tl.uint32)
    h = (h ^ (h >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    h = (h ^ (h >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return (h >> (32 - DROPPED_BITS)).to(tl.int32)


@triton.jit(do_not_specialize=["seed", "sample_step"])
def _requantize(
    source: tl.tensor,
    change: tl.tensor,
    stochastic: tl.tensor,
    qdata: tl.tensor,
    scales: tl.tensor,
    smoothing: tl.tensor | None,
    centre: tl.tensor | None,
    offset: tl.tensor | None,
    sample: tl.tensor | None,
    source_scale: tl.tensor,
    int8_max: tl.tensor,
    seed: tl.tensor,
    sample_step: tl.tensor,
    columns: tl.tensor,
    SAMPLED: tl.constexpr,
    LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    inside = tl.arange(0, LENGTH)
    places = tl.program_id(0) * columns + inside
    live = inside < columns
    x = tl.load(source + places, live, 0)
    x = _from_e4m3(x) if source.dtype.element_ty == tl.uint8 else x.to(tl.float32)
    if change is not None:
        x += tl.load(change + places, live, 0.0)
    if sample is not None:
        number = tl.program_id(0) // sample_step
        if tl.program_id(0) % sample_step == 0 and number < SAMPLED:
            tl.store(sample + number * columns + inside, (x * source_scale).to(tl.float16), live)
    if centre is not None:
        tl.store(
            offset + tl.program_id(0), tl.sum(x * tl.load(centre + inside, live, 0.0).to(tl.float32)) * source_scale
        )
    if qdata.dtype.element_ty == tl.int8:
        x /= tl.load(smoothing + inside, live, 1.0).to(tl.float32)
        peak = peak_of(x)
        y = rotated((x * (1 / peak)).to(tl.float16), GROUP)
        scale = peak_of(y) / int8_max
        tl.store(qdata + places, to_int8(y * (1 / scale)).reshape(LENGTH), live)
        scale *= peak
    else:
        peak = peak_of(x)
        scale = peak / FP8_MAX
        at_random = False if stochastic is None else tl.load(stochastic)
        if at_random:  # as `quantize.stochastic_fp8_rows` does
            scale = ((scale.to(tl.int32, bitcast=True) + (1 << 23)) & (255 << 23)).to(tl.float32, bitcast=True)
            bits = (x * (1 / scale)).to(tl.int32, bitcast=True) + _noise(places, seed)
            x = (bits & -(1 << DROPPED_BITS)).to(tl.float32, bitcast=True)
        else:
            x *= 1 / scale
        tl.store(qdata + places, x.to(qdata.dtype.element_ty), live)
    tl.store(scales + tl.program_id(0), scale * source_scale + peak * 0)  # a NaN must survive the bits' handling
