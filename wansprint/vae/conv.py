"""One convolution of a VAE: the rows that it needs for a strip, and the frames that it keeps."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.convolution import Convolution, Features, norm_and_silu
from ..kernels.convolution_choice import ConvolutionChoice, convolve
from ..kernels.tiles import ConvolutionTile


class Strip(NamedTuple):
    """Some rows of frames of this height and width."""

    start: int
    stop: int
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return (self.stop - self.start) * self.width

    def doubled(self) -> "Strip":
        return Strip(*(2 * size for size in self))

    def halved(self) -> "Strip":
        return Strip(self.start // 2, (self.stop + 1) // 2, self.height // 2, self.width // 2)

    def with_halo(self, above: int, below: int) -> "Strip":
        return self._replace(start=max(self.start - above, 0), stop=min(self.stop + below, self.height))

    def within(self, outer: "Strip") -> slice:
        return slice(self.start - outer.start, self.stop - outer.start)


@dataclass
class Norm:
    gamma: Tensor
    """The host's own tensor, until the network is loaded."""
    is_only_use: bool = False
    """Its layer does not read the input as it came."""

    def with_silu(self, x: Features) -> Tensor:
        return x.normed if x.normed is not None else norm_and_silu(raw_of(x), self.gamma)


def raw_of(x: Features) -> Tensor:
    assert x.raw is not None
    return x.raw


class Conv:
    """Frames before the video's first count as zero, and so does all beyond a frame's edges."""

    strip: Strip
    source: Strip
    """The rows that it takes for `strip`."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int = 1, scale: int = 1) -> None:
        """The host's own tensors, which are only read. With `scale` 2 each pixel is doubled first."""
        self.tensors, self.stride, self.scale = (weight, bias), stride, scale
        self.outputs, self.channels, self.size = len(weight), weight.shape[1], weight.shape[-1]
        self.looks_back = weight.shape[2] - 1 if weight.ndim == 5 else 0
        self._history: deque[Tensor] = deque(maxlen=self.looks_back)
        self._tile: ConvolutionTile | None = None

    @property
    def weights(self) -> int:
        """Those that each pixel of the result meets."""
        return self.tensors[0].numel() * 4 // 9 if self.scale == 2 else self.tensors[0].numel()

    def load(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, choice: ConvolutionChoice) -> None:
        """From copies of its tensors on the device."""
        self._tile = choice.tiles[self.channels, self.outputs]
        layer = Convolution.of(weight.to(dtype), bias.to(dtype), self.stride, self.scale)
        self._layer = layer.in_runs(self._tile.depth) if self._tile else layer

    def begin(self, strip: Strip, following: Norm | None = None) -> Strip:
        """Starts a video anew, to give these rows of it. It applies the following layer's norm on the way."""
        self.strip, self._following = strip, following
        self.forget()
        if self.stride == 2:
            self.source, self._top, self._rows = strip.doubled().with_halo(0, 1), 0, strip.stop - strip.start
        else:
            grid, halo = strip.halved() if self.scale == 2 else strip, self.size // 2
            self.source = grid.with_halo(halo, halo)
            self._top, self._rows = grid.start - halo - self.source.start, grid.stop - grid.start
            self._cut = strip.within(grid.doubled())  # of use only with `scale` 2
        return self.source

    def forget(self) -> None:
        self._history.clear()

    def pass_over(self, x: Tensor) -> None:
        """A frame for which no result is wanted."""
        self._history.append(self._filled_up(x))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Features:
        frames, norm = (*self._history, self._filled_up(x)), self._following
        self._history.append(frames[-1])
        gamma, keeps_raw = (None, True) if norm is None else (norm.gamma, not norm.is_only_use)
        y = convolve(frames, self._layer, self._top, self._rows, residual, gamma, keeps_raw, self._tile)
        return y if self.scale == 1 else Features(*(each if each is None else each[self._cut] for each in y))

    def _filled_up(self, x: Tensor) -> Tensor:
        missing = -self.channels % self._tile.depth if self._tile else 0
        return (F.pad(x, (0, missing)) if missing else x).contiguous()
