"""The encoder or the decoder as a list of layers, read from tensors under Wan's own names."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count, takewhile

from torch import Tensor

from .conv import Conv
from .layers import Attention, Head, Layer, Patches, Residual, Stage, TimeDown, TimeUp

Tensors = Mapping[str, Tensor]
MakeLayers = Callable[[Tensors], list[Layer]]


def encoder(tensors: Tensors) -> list[Layer]:
    """It gives the latents' means, and then as many channels of their log-variances."""
    return [
        *[Patches(0.5)] * has_stages(tensors),
        Layer(_conv(tensors, "encoder.conv1")),
        *_sequence(tensors, "encoder.downsamples"),
        *_sequence(tensors, "encoder.middle"),
        Head(tensors["encoder.head.0.gamma"], _conv(tensors, "encoder.head.2")),
        Layer(_conv(tensors, "conv1")),
    ]


def decoder(tensors: Tensors) -> list[Layer]:
    return [
        Layer(_conv(tensors, "conv2")),
        Layer(_conv(tensors, "decoder.conv1")),
        *_sequence(tensors, "decoder.middle"),
        *_sequence(tensors, "decoder.upsamples"),
        Head(tensors["decoder.head.0.gamma"], _conv(tensors, "decoder.head.2")),
        *[Patches(2)] * has_stages(tensors),
    ]


def has_stages(tensors: Tensors) -> bool:
    """As Wan 2.2's has."""
    return "decoder.upsamples.0.upsamples.0.residual.0.gamma" in tensors


def _conv(tensors: Tensors, name: str, stride: int = 1, scale: int = 1) -> Conv:
    return Conv(tensors[f"{name}.weight"], tensors[f"{name}.bias"], stride, scale)


def _sequence(tensors: Tensors, prefix: str) -> Iterator[Layer]:
    for layers in takewhile(bool, (_module(tensors, f"{prefix}.{index}") for index in count())):
        yield from layers


def _module(tensors: Tensors, name: str) -> list[Layer]:
    """Nothing if there is none of this name."""
    is_up, has_time = name.startswith("decoder"), f"{name}.time_conv.weight" in tensors
    if f"{name}.residual.0.gamma" in tensors:
        gammas = [tensors[f"{name}.residual.{index}.gamma"] for index in (0, 3)]
        shortcut = _conv(tensors, f"{name}.shortcut") if f"{name}.shortcut.weight" in tensors else None
        return [Residual(gammas, _conv(tensors, f"{name}.residual.2"), _conv(tensors, f"{name}.residual.6"), shortcut)]
    if f"{name}.to_qkv.weight" in tensors:
        convs = (_conv(tensors, f"{name}.{part}") for part in ("to_qkv", "proj"))
        return [Attention(tensors[f"{name}.norm.gamma"], *convs)]
    if f"{name}.resample.1.weight" in tensors and is_up:
        halves = (tensors[f"{name}.time_conv.{part}"].chunk(2) for part in ("weight", "bias"))
        in_time = [TimeUp(*map(Conv, *halves))] if has_time else []
        return [*in_time, Layer(_conv(tensors, f"{name}.resample.1", scale=2))]
    if f"{name}.resample.1.weight" in tensors:
        after = [TimeDown(_conv(tensors, f"{name}.time_conv"))] if has_time else []
        return [Layer(_conv(tensors, f"{name}.resample.1", stride=2)), *after]
    inner_name = f"{name}.{'upsamples' if is_up else 'downsamples'}"
    if f"{inner_name}.0.residual.0.gamma" not in tensors:
        return []
    inner = list(_sequence(tensors, inner_name))
    return inner if is_up and inner[-1].zoom == 1 else [Stage(inner)]  # the decoder's last has no shortcut
