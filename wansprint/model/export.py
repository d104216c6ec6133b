"""Exports a graph with its weights as inputs, and with every axis of its signature dynamic."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .signature import Axis, Input, Signature

# A size of 1 would be baked in, and two equal sizes could be taken for one. Kernels are tuned at these.
EXPORT_SIZES = {"batch": 2, "frames": 3, "height": 10, "width": 14, "tokens": 8190, "timesteps": 5}
EXPORT_SIZES |= {"prompt": 512, "image": 257}


class Flat(torch.nn.Module):
    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature = signature

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self.signature.call_flat(self.signature.eager, *tensors)


def export(signature: Signature, examples: Sequence[Tensor]) -> torch.export.ExportedProgram:
    axes = {axis for wanted in signature.inputs for axis in wanted.shape if isinstance(axis, Axis)}
    dims = {axis: torch.export.Dim(axis.name, min=1, max=axis.most // axis.step) for axis in axes}
    dims = {axis: dim if axis.step == 1 else axis.step * dim for axis, dim in dims.items()}
    shapes = tuple(
        {i: dims[axis] for i, axis in enumerate(wanted.shape) if isinstance(axis, Axis)} for wanted in signature.inputs
    )
    return torch.export.export(Flat(signature), tuple(examples), dynamic_shapes=(shapes,), strict=False)


def shape_at(wanted: Input, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[axis.name] if isinstance(axis, Axis) else axis for axis in wanted.shape]
