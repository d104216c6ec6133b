"""Which kernel runs each of a VAE's convolutions here: ours in one of its tile shapes, or PyTorch's."""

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

Widths = tuple[int, int]
"""A layer's channels and outputs."""

PYTORCH = "PyTorch"
WORST_ERROR = 0.02
TRIAL_CHANNELS, TIMED_FRAME = 192, (192, 320)
# Our kernel counts a frame's values in 32 bits.
MOST_VALUES = 1 << 31


class ConvolutionChoice(NamedTuple):
    tiles: dict[Widths, ConvolutionTile | None]
    """None stands for PyTorch."""
    why_not_ours: str | None
    """Where no layer gets our kernel."""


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
    """As the reference, which runs if there is no tile."""
    height, width, channels = frames[0].shape
    if tile is None or (height + 2) * width * max(channels, len(layer.weight)) >= MOST_VALUES:
        return reference_convolve(frames, layer, top, rows, residual, gamma, keeps_raw)
    from .triton import convolution

    fused = gamma if layer.outputs <= tile.columns else None
    (raw, normed), launch = convolution.convolve(
        frames, layer, top, rows, residual, fused, keeps_raw or fused is None, tile
    )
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
    if reason := why_never_ours(device, dtype):
        return ConvolutionChoice(tiles, reason)
    rivals = {widths: convolution_tiles(capability(device), *widths) for widths in tiles}
    probes = {(tile, device, dtype): partial(error_of_tile, tile, device, dtype) for tile in chain(*rivals.values())}
    selector.build_ahead(probes, check_cancel)
    failures = {key[0]: selector.probe(key, device, error, WORST_ERROR).failure for key, error in probes.items()}
    for widths, some in rivals.items():
        if working := {str(tile): tile for tile in some if failures[tile] is None}:
            runs = partial(_timed_runs, working, some[0].columns, device, dtype)
            seconds = selector.timings(("convolution", dtype), [*working, PYTORCH], device, runs, check_cancel)
            tiles[widths] = working.get(fastest(seconds))
    reason = next(filter(None, failures.values()), "PyTorch's are faster here")
    return ConvolutionChoice(tiles, None if any(tiles.values()) else reason)


def _timed_runs(
    tiles: dict[str, ConvolutionTile], outputs: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Run]:
    """A residual block's second convolution."""
    random = partial(torch.randn, device=device, dtype=dtype)
    layer = Convolution.of(random(outputs, TRIAL_CHANNELS, 3, 3, 3) / 64, random(outputs))
    frames, residual = random(3, *TIMED_FRAME, TRIAL_CHANNELS).unbind(), random(*TIMED_FRAME, outputs)
    rest = (-1, len(residual), residual, layer.bias, True)
    runs: dict[str, Run] = {
        name: partial(convolve, frames, layer.in_runs(tile.depth), *rest, tile) for name, tile in tiles.items()
    }
    return runs | {PYTORCH: partial(convolve, frames, layer, *rest, None)}


def error_of_tile(tile: ConvolutionTile, device: torch.device, dtype: torch.dtype) -> float:
    """The worst of a causal layer, a halving one and a doubling one. The narrowest tile also gives RGB."""
    generator, errors = torch.Generator().manual_seed(0), []

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    for taps, stride, scale, top in (((3, 3, 3), 1, 1, -1), ((3, 3), 2, 1, 0), ((3, 3), 1, 2, -1)):
        outputs = 3 if stride == 2 and tile.columns == CONVOLUTION_TILES[1][0].columns else tile.columns
        layer = Convolution.of(random(outputs, 64, *taps) / 32, random(outputs), stride, scale)
        layer = layer.in_runs(tile.depth)
        frames, rows = random(layer.weight.shape[3], 18, 22, 64).unbind(), 18 // stride
        arguments = (frames, layer, top, rows, random(rows * scale, 22 // stride * scale, outputs), layer.bias)
        results = zip(convolve(*arguments, True, tile), reference_convolve(*arguments), strict=True)
        errors += [
            relative_error(ours, expected) for ours, expected in results if expected is not None and ours is not None
        ]
    return float(torch.tensor(errors).max())  # which keeps a NaN
