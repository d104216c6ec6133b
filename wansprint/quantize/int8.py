"""INT8 weights with one scale a row."""

from torch import Tensor

from .fp8 import Matrix


def int8_rows(weight: Tensor) -> Matrix:
    from torchao.quantization import Int8Tensor, PerRow  # takes seconds to import

    quantized = Int8Tensor.from_hp(weight.float(), PerRow())
    return Matrix(quantized.qdata, quantized.scale.reshape(-1, 1))
