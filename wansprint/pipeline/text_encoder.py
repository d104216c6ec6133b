"""INT8 weights for a pipeline's UMT5 encoder."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..load.trip import Trip, make_trips
from ..quantize.fp8 import Matrix


class Int8Linear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, weight: Matrix, in_fp32: bool) -> None:
        super().__init__()
        assert weight.scale is not None
        self.weight, self.bias = torch.nn.Parameter(weight.values, requires_grad=False), layer.bias
        # As integers, so that a cast of the model does not round them.
        self.scale_bits = torch.nn.Parameter(weight.scale.view(torch.int32), requires_grad=False)
        self.in_fp32 = in_fp32

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.in_fp32 else x.dtype
        weight = Matrix(self.weight, self.scale_bits.view(torch.float32)).dense(dtype)
        return F.linear(x.to(dtype), weight, None if self.bias is None else self.bias.to(dtype))


def quantize_layers(encoder: torch.nn.Module, device: torch.device, move: bool) -> Iterator[float]:
    """One by one, and gives the share that is done. With `move`, they stay on the device."""
    names = [name for name, module in encoder.named_modules() if type(module) is torch.nn.Linear]
    for done, name in enumerate(names, 1):
        layer = encoder.get_submodule(name)
        assert isinstance(layer, torch.nn.Linear)
        [(codes, scale)] = make_trips([Trip(name, layer.weight.detach(), torch.int8)], device)
        assert scale is not None
        home = device if move else layer.weight.device
        # In an fp16 model transformers keeps one layer of each block in fp32, since its result would overflow.
        in_fp32 = layer.weight.dtype == torch.float32 != encoder.dtype
        encoder.set_submodule(name, Int8Linear(layer, Matrix(codes.to(home), scale.to(home)), in_fp32))
        yield done / len(names)
