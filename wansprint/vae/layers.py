"""The layers of Wan's VAEs. Each takes one frame, [rows, width, channels], and gives those that are then complete."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.convolution import Features, norm
from .conv import Conv, Norm, Strip, raw_of


class Layer:
    """As it stands, one convolution."""

    norm: Norm | None = None
    """With a SiLU, the first thing that it does."""
    frames_in = frames_out = 1
    """It turns so many frames into so many, apart from a video's first, which stays one."""

    def __init__(self, *convs: Conv) -> None:
        self.convs = convs
        self.norms: list[Norm] = []
        self.zoom = math.prod(conv.scale / conv.stride for conv in convs)
        self.looks_back = sum(conv.looks_back for conv in convs)

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        """Starts a video anew, to give these rows of it. It needs those that it returns."""
        return self.convs[0].begin(strip, following)

    def __call__(self, x: Features) -> list[Features]:
        return [self.convs[0](raw_of(x))]


def begin_all(layers: Sequence[Layer], strip: Strip) -> Strip:
    following = None
    for layer in reversed(layers):
        strip, following = layer.begin(strip, following), layer.norm
    return strip


class Head(Layer):
    norm: Norm

    def __init__(self, gamma: Tensor, conv: Conv) -> None:
        super().__init__(conv)
        self.norm = Norm(gamma, is_only_use=True)
        self.norms = [self.norm]

    def __call__(self, x: Features) -> list[Features]:
        return [self.convs[0](self.norm.with_silu(x))]


class Residual(Layer):
    norm: Norm

    def __init__(self, gammas: Sequence[Tensor], first: Conv, second: Conv, shortcut: Conv | None) -> None:
        super().__init__(first, second, *filter(None, [shortcut]))
        self.norm, self._inner, self._shortcut = Norm(gammas[0]), Norm(gammas[1], is_only_use=True), shortcut
        self.norms = [self.norm, self._inner]

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        if self._shortcut:
            self._shortcut.begin(strip)
        source = self.convs[0].begin(self.convs[1].begin(strip, following), self._inner)
        self._rows = strip.within(source)
        return source

    def __call__(self, x: Features) -> list[Features]:
        hidden = self._inner.with_silu(self.convs[0](self.norm.with_silu(x)))
        residual = raw_of(x)[self._rows]
        return [self.convs[1](hidden, raw_of(self._shortcut(residual)) if self._shortcut else residual.contiguous())]


class Attention(Layer):
    """One head, over a whole frame."""

    def __init__(self, gamma: Tensor, to_qkv: Conv, proj: Conv) -> None:
        super().__init__(to_qkv, proj)
        self.norms = [Norm(gamma)]

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        assert (strip.start, strip.stop) == (0, strip.height)
        return self.convs[0].begin(self.convs[1].begin(strip, following))

    def __call__(self, x: Features) -> list[Features]:
        frame = raw_of(x)
        q, k, v = raw_of(self.convs[0](norm(frame, self.norms[0].gamma))).flatten(0, 1)[None, None].chunk(3, -1)
        return [self.convs[1](F.scaled_dot_product_attention(q, k, v).reshape(frame.shape), frame)]


class TimeUp(Layer):
    """Each of its two convolutions gives a frame. They never see the video's first."""

    frames_out = 2

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        self._is_first = True
        for conv in self.convs:
            conv.begin(strip, following)
        return strip

    def __call__(self, x: Features) -> list[Features]:
        is_first, self._is_first = self._is_first, False
        return [Features(x.raw)] if is_first else [conv(raw_of(x)) for conv in self.convs]


class TimeDown(Layer):
    frames_in = 2

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        self._seen = 0
        return super().begin(strip, following)

    def __call__(self, x: Features) -> list[Features]:
        index, self._seen = self._seen, self._seen + 1
        if index and index % 2 == 0:
            return super().__call__(x)
        self.convs[0].pass_over(raw_of(x))
        return [] if index else [Features(x.raw)]


class Stage(Layer):
    """Wan 2.2's. Its input goes around its layers, with pixels and frames traded for channels, and is added."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(*(conv for layer in layers for conv in layer.convs))
        self._layers, self.norm = layers, layers[0].norm
        self.norms = [each for layer in layers for each in layer.norms]
        self.frames_in = math.prod(layer.frames_in for layer in layers)
        self.frames_out = math.prod(layer.frames_out for layer in layers)

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        source = begin_all(self._layers, strip)
        taken = strip.halved() if self.zoom > 1 else strip.doubled() if self.zoom < 1 else strip
        self._rows, self._cut = taken.within(source), strip.within(taken.doubled() if self.zoom > 1 else strip)
        self._before: Tensor | None = None
        return source

    def __call__(self, x: Features) -> list[Features]:
        frames, now = [x], raw_of(x)[self._rows]
        for layer in self._layers:
            frames = [result for frame in frames for result in layer(frame)]
        before, self._before = self._before, now if self.frames_in > 1 else None
        if not frames:
            return []
        results = [raw_of(frame) for frame in frames]
        outputs = results[0].shape[2]
        shortcuts = self._repeated(now, outputs) if self.zoom > 1 else [self._averaged(before, now, outputs)]
        return [Features(y + each[self._cut]) for y, each in zip(results, shortcuts[-len(results) :], strict=True)]

    def _repeated(self, x: Tensor, outputs: int) -> Sequence[Tensor]:
        rows, width, channels = x.shape
        x = x.repeat_interleave(outputs * self.frames_out * 4 // channels, -1)
        x = x.view(rows, width, outputs, self.frames_out, 2, 2).permute(3, 0, 4, 1, 5, 2)
        return x.reshape(self.frames_out, 2 * rows, 2 * width, outputs).unbind()

    def _averaged(self, before: Tensor | None, now: Tensor, outputs: int) -> Tensor:
        side = round(1 / self.zoom)
        x = (
            now[None]
            if self.frames_in == 1
            else torch.stack([torch.zeros_like(now) if before is None else before, now])
        )
        x = x.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(1, 3, 5, 0, 2, 4)
        return x.reshape(*x.shape[:2], outputs, -1).mean(-1)


class Patches(Layer):
    """Wan 2.2 works on squares of 2×2 pixels. A `zoom` of 0.5 makes them, and one of 2 undoes that."""

    def __init__(self, zoom: float) -> None:
        super().__init__()
        self.zoom = zoom

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        self._cut = strip.within(strip.halved().doubled())
        return strip.halved() if self.zoom > 1 else strip.doubled()

    def __call__(self, x: Features) -> list[Features]:
        rows, width, _ = (frame := raw_of(x)).shape
        if self.zoom > 1:
            pixels = frame.reshape(rows, width, -1, 2, 2).permute(0, 4, 1, 3, 2)
            return [Features(pixels.reshape(2 * rows, 2 * width, -1)[self._cut])]
        return [Features(frame.reshape(rows // 2, 2, width // 2, 2, -1).permute(0, 2, 4, 3, 1).flatten(2))]


class Pointwise(Layer):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def begin(self, strip: Strip, following: Norm | None) -> Strip:
        return strip

    def __call__(self, x: Features) -> list[Features]:
        return [Features(self._function(raw_of(x)))]
