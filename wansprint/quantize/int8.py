"""INT8 with one scale a row, and the rotation that makes activations fit for it.

One large channel would take up INT8's whole range, and leave the others a few codes. So each run of GROUP channels is
multiplied by a Hadamard matrix, in the weights and in the activations alike, which leaves their product as it is.
"""

import functools

import torch
from torch import Tensor

from ..attention.constants import lasting
from ..libraries import torchao
from .fp8 import Matrix

GROUP = 128
INT8_MAX = 127


def int8_rows(weight: Tensor) -> Matrix:
    library = torchao("quantization")
    quantized = library.Int8Tensor.from_hp(weight.float(), library.PerRow())
    return Matrix(quantized.qdata, quantized.scale.reshape(-1, 1))


@functools.cache
def hadamard(device: torch.device, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """Its entries are ±scale. Its rows have fixed random signs, or a constant vector would land on one channel."""
    matrix = torch.ones(1, 1)
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    signs = torch.randint(2, (GROUP, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return lasting((matrix * signs * scale).to(dtype), device)


def token_rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """It divides by all that the two rotations add, so no value grows, and fp16 cannot overflow."""
    return hadamard(device, dtype, 1 / GROUP)


def rotated(x: Tensor, rotation: Tensor) -> Tensor:
    return (x.to(rotation.dtype).unflatten(-1, (-1, GROUP)) @ rotation).flatten(-2)


def rotated_rows(weight: Tensor) -> Matrix:
    return int8_rows(rotated(weight, hadamard(weight.device, torch.float32)))
