"""The shapes in which our Triton kernels can cut their work on each kind of card. The clock decides among them.

Only shapes that need no more registers than the card has are listed: tests/test_other_cards.py compiles each.
"""

from typing import NamedTuple

import torch

from .eight_bit import Variant

# Compute capabilities.
AMPERE, ADA, HOPPER = 80, 89, 90
HOPPER_ROWS = 192
"""The queries of one program of the Hopper attention kernel."""


class MatmulTile(NamedTuple):
    """Every shape gives the same bits."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    """Whose probabilities are taken against one maximum."""
    warps: int
    stages: int


class ConvolutionTile(NamedTuple):
    pixels: int
    columns: int
    """A power of two, or the sum of two."""
    depth: int
    warps: int
    stages: int
    in_halves: bool = False

    def __str__(self) -> str:
        return f"{self.pixels}x{self.columns}x{self.depth}"


MATMUL_TILES = MatmulTile(128, 128, 64, 4, 4), MatmulTile(256, 128, 64, 8, 4), MatmulTile(256, 128, 128, 8, 3)
# From Triton 3.8 on, Hopper waits for its shared memory in every turn, so it takes fewer and deeper ones.
HOPPER_MATMUL_TILE = MatmulTile(128, 128, 128, 4, 3)
# The first whose key divides a layer's outputs counts. One that has all the outputs can also apply the next norm.
CONVOLUTION_TILES = {
    192: (ConvolutionTile(64, 192, 64, 4, 3), ConvolutionTile(128, 192, 32, 8, 4)),
    256: (ConvolutionTile(128, 256, 64, 8, 3), ConvolutionTile(128, 128, 64, 4, 3)),
    160: (ConvolutionTile(64, 160, 32, 4, 4), ConvolutionTile(128, 160, 32, 8, 4)),
    96: (ConvolutionTile(128, 96, 32, 4, 4), ConvolutionTile(256, 96, 32, 8, 4)),
    1: (ConvolutionTile(128, 32, 32, 4, 4),),
}
LEAST_DEPTH = 32


def capability(device: torch.device) -> int:
    """86 for sm_86, and 0 for all but NVIDIA's cards."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def needs_two_dots(card: int) -> bool:
    """For sm_8x, Triton 3.8 and 3.9 prefetch the operands of a loop that has a single dot, and spill them."""
    return AMPERE <= card < HOPPER


def attention_tiles(card: int, variant: Variant) -> tuple[AttentionTile, ...]:
    """`card` is a compute capability."""
    if card == HOPPER:
        return (AttentionTile(128, 128, 8, 3) if variant.values == torch.float16 else AttentionTile(64, 128, 4, 3),)
    if variant.values == torch.float16:
        return (AttentionTile(128, 64, 8, 3),)
    stages = (2, 3) if variant.values == torch.int8 else (3,) if variant.short_sums else (2,)
    return tuple(AttentionTile(128, 128, 8, each) for each in stages)


def convolution_tiles(card: int, channels: int, outputs: int) -> tuple[ConvolutionTile, ...]:
    """Only Hopper has registers to spare for a deeper step, since its tensor cores read shared memory themselves."""
    found = next(some for columns, some in CONVOLUTION_TILES.items() if outputs % columns == 0)
    if needs_two_dots(card):  # the other widths have two already, or registers enough
        found = tuple(tile._replace(in_halves=tile.columns == 128) for tile in found)
    return tuple(
        tile if card == HOPPER and channels % tile.depth == 0 else tile._replace(depth=LEAST_DEPTH) for tile in found
    )
