"""Autotunes each of a VAE's convolutions between our kernel's tile shapes and PyTorch's convolution."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..util.quality import relative_error
from .convolution import Convolution, Features, norm_and_silu, reference_convolve
from .select import Run, fastest, selector
from .tiles import AMPERE, CONVOLUTION_TILES, ConvolutionTile, capability, convolution_tiles

Widths = tuple[int, int]  # These are a layer's input and output channels.

# A layer's candidates depend only on which tile divides its outputs, and whether 64 divides its input channels.
EVERY_KIND_OF_WIDTHS = [(channels, outputs) for channels in (32, 64) for outputs in CONVOLUTION_TILES]
PYTORCH = "PyTorch"
WORST_ERROR = 0.02
TIMED_CHANNELS = 192
TIMED_FRAME = (192, 320)
MAX_VALUES = 1 << 31  # Our kernel indexes a frame with 32-bit offsets.


class ConvolutionChoice(NamedTuple):
    tiles: dict[Widths, ConvolutionTile | None]  # None selects PyTorch's convolution.
    why_not_ours: str | None  # This is set only if no layer runs on our kernel.


def convolve(
    frames: Sequence[Tensor],
    layer: Convolution,
    top: int,
    rows: int,
    residual: Tensor | None,
    gamma: Tensor | None,
    keeps_raw: bool,
    tile: ConvolutionTile | None,
) -> Features:
    """Computes `reference_convolve` on our kernel, or on PyTorch if there is no tile or the frame is too large."""
    height, width, channels = frames[0].shape
    if tile is None or (height + 2) * width * max(channels, len(layer.weight)) >= MAX_VALUES:
        return reference_convolve(frames, layer, top, rows, residual, gamma, keeps_raw)
    from .triton import convolution

    fused = gamma if layer.outputs <= tile.columns else None
    needs_raw = keeps_raw or fused is None
    (raw, normed), launch = convolution.convolve(frames, layer, top, rows, residual, fused, needs_raw, tile)
    launch.run(frames[0].device)
    if gamma is not None and raw is not None and normed is None:
        normed = norm_and_silu(raw, gamma)
    return Features(raw if keeps_raw else None, normed)


def why_never_ours(device: torch.device, dtype: torch.dtype) -> str | None:
    if capability(device) < AMPERE:
        return "they need an NVIDIA card from the RTX 30 series on"
    return "they need the VAE in 16 bits" if dtype.itemsize != 2 else None


def choose_convolutions(
    wanted: Iterable[Widths], device: torch.device, dtype: torch.dtype, check_cancel: Run
) -> ConvolutionChoice:
    tiles: dict[Widths, ConvolutionTile | None] = dict.fromkeys(wanted)
    reason = why_never_ours(device, dtype)
    if reason:
        return ConvolutionChoice(tiles, reason)
    candidates = {widths: convolution_tiles(capability(device), *widths) for widths in tiles}
    probes = {
        (tile, device, dtype): partial(error_of_tile, tile, device, dtype) for tile in chain(*candidates.values())
    }
    selector.build_ahead(probes, check_cancel)
    failures = {key[0]: selector.probe(key, device, error, WORST_ERROR).failure for key, error in probes.items()}
    for widths, shapes in candidates.items():
        working = {str(tile): tile for tile in shapes if failures[tile] is None}
        if working:
            runs = partial(_timed_runs, working, shapes[0].columns, device, dtype)
            seconds = selector.timings(("convolution", dtype), [*working, PYTORCH], device, runs, check_cancel)
            tiles[widths] = working.get(fastest(seconds))
    reason = next(filter(None, failures.values()), "PyTorch's are faster here")
    return ConvolutionChoice(tiles, None if any(tiles.values()) else reason)


def _timed_runs(
    tiles: dict[str, ConvolutionTile], outputs: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Run]:
    """Returns the calls to time for each candidate, on a layer like a residual block's second convolution."""
    random = partial(torch.randn, device=device, dtype=dtype)
    layer = Convolution.of(random(outputs, TIMED_CHANNELS, 3, 3, 3) / 64, random(outputs))
    frames = random(3, *TIMED_FRAME, TIMED_CHANNELS).unbind()
    residual = random(*TIMED_FRAME, outputs)
    rest = (-1, len(residual), residual, layer.bias, True)
    runs: dict[str, Run] = {
        name: partial(convolve, frames, layer.in_channel_blocks(tile.depth), *rest, tile)
        for name, tile in tiles.items()
    }
    return runs | {PYTORCH: partial(convolve, frames, layer, *rest, None)}


def error_of_tile(tile: ConvolutionTile, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the worst error over a causal, a strided and an upsampling layer. The narrowest tile also does RGB."""
    generator = torch.Generator().manual_seed(0)
    errors = []

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    for taps, stride, scale, top in (((3, 3, 3), 1, 1, -1), ((3, 3), 2, 1, 0), ((3, 3), 1, 2, -1)):
        outputs = 3 if stride == 2 and tile.columns == CONVOLUTION_TILES[1][0].columns else tile.columns
        layer = Convolution.of(random(outputs, 64, *taps) / 32, random(outputs), stride, scale)
        layer = layer.in_channel_blocks(tile.depth)
        frames = random(layer.weight.shape[3], 18, 22, 64).unbind()
        rows = 18 // stride
        arguments = (frames, layer, top, rows, random(rows * scale, 22 // stride * scale, outputs), layer.bias)
        for ours, expected in zip(convolve(*arguments, True, tile), reference_convolve(*arguments), strict=True):
            if ours is not None and expected is not None:
                errors.append(relative_error(ours, expected))
    return float(torch.tensor(errors).max())  # Unlike Python's max, this propagates NaN.
