"""The convolution of Wan's VAEs, one frame at a time, in PyTorch. A frame is [rows, width, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Wan divides by a length of at least 1e-12.
NORM_EPS = 1e-24


class Features(NamedTuple):
    raw: Tensor | None
    normed: Tensor | None = None
    """After the next layer's norm and SiLU."""


@dataclass(frozen=True)
class Convolution:
    weight: Tensor
    """[outputs, size, size, frames, runs, channels of a run]. With `scale` 2, the outputs of each of four pixels."""
    bias: Tensor
    stride: int = 1
    scale: int = 1

    @staticmethod
    def of(weight: Tensor, bias: Tensor, stride: int = 1, scale: int = 1) -> "Convolution":
        """Copies a Conv3d's tensors or a Conv2d's.

        With `scale` 2 it is a 3×3 one on doubled pixels. Taps that meet the same pixel are added up, which leaves 2×2.
        """
        if scale == 2:
            rows = _added_taps(weight.float(), 2)
            weight = torch.cat([phase for row in rows for phase in _added_taps(row, 3)]).to(weight.dtype)
        weight = (weight if weight.ndim == 5 else weight[:, :, None]).permute(0, 3, 4, 2, 1).unsqueeze(4)
        return Convolution(weight.clone(memory_format=torch.contiguous_format), bias.clone(), stride, scale)

    def in_runs(self, depth: int) -> "Convolution":
        """For our kernel, whose step then reads its weights in one piece. Channels are filled up with zeros."""
        weight = self.weight.flatten(4)
        weight = F.pad(weight, (0, -weight.shape[4] % depth)).unflatten(4, (-1, depth))
        return replace(self, weight=weight.movedim(0, 4).contiguous().movedim(4, 0))

    @property
    def outputs(self) -> int:
        return self.bias.shape[0]

    @property
    def size(self) -> int:
        return self.weight.shape[1]


def _added_taps(weight: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """For an even pixel, and for an odd one."""
    before, middle, after = weight.unbind(axis)
    return torch.stack([before, middle + after], axis), torch.stack([before + middle, after], axis)


def norm(x: Tensor, gamma: Tensor) -> Tensor:
    return F.rms_norm(x, gamma.shape, gamma, NORM_EPS)


def norm_and_silu(x: Tensor, gamma: Tensor) -> Tensor:
    return F.silu(norm(x, gamma), inplace=True)


def reference_convolve(
    frames: Sequence[Tensor],
    layer: Convolution,
    top: int,
    rows: int,
    residual: Tensor | None = None,
    gamma: Tensor | None = None,
    keeps_raw: bool = True,
) -> Features:
    """`frames` end with the present one. It gives `rows` times the scale, and its first tap is at row `top`, or -1."""
    x = (torch.cat(list(frames), -1) if len(frames) > 1 else frames[0])[None].movedim(-1, 1)
    weight, padding = layer.weight[:, :, :, -len(frames) :].flatten(3).movedim(-1, 1), layer.size // 2
    if layer.stride == 2:
        x, padding = F.pad(x, (0, 1, 0, 1)), 0
    y = F.conv2d(x, weight, None, layer.stride, padding)[0].movedim(0, -1)
    y = y[top + padding :]
    if layer.scale == 2:
        width, phases = y.shape[1] - 1, y.unflatten(2, (2, 2, -1))
        y = y.new_empty(2 * rows, 2 * width, layer.outputs)
        for dy, dx in product((0, 1), repeat=2):
            torch.add(phases[dy : dy + rows, dx : dx + width, dy, dx], layer.bias, out=y[dy::2, dx::2])
    else:
        y = y[:rows].contiguous().add_(layer.bias)
    if residual is not None:
        y.add_(residual)
    return Features(y if keeps_raw else None, None if gamma is None else norm_and_silu(y, gamma))
