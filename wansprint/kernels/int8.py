"""Our INT8 layer as two operators: Triton kernels on a card, and their references in PyTorch elsewhere.

A compiler leaves an operator as it is, so a package calls the same kernels as eager code does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import tiles
from .quantize import QuantizedWeight, rotated_rows

HOPPER = "hopper"
DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}
TILES = {str(tile): tile for tile in (*tiles.MATMUL_TILES, tiles.HOPPER_MATMUL_TILE)}


def reference_tokens(x: Tensor, factors: Tensor, gelu: bool, centre: Tensor | None = None) -> QuantizedWeight:
    x = F.gelu(x.float(), approximate="tanh") if gelu else x.float()
    return rotated_rows((x if centre is None else x - centre) * factors)


def reference_linear(x: QuantizedWeight, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert x.scale is not None and weight.scale is not None
    y = (x.qdata.float() @ weight.qdata.float().t()).mul_(x.scale).mul_(weight.scale.t())
    return (y if bias is None else y.add_(bias)).to(dtype)


@torch.library.custom_op("wansprint::int8_tokens", mutates_args=())
def _tokens(x: Tensor, factors: Tensor, gelu: bool, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives x [tokens, K], after GELU if asked for, centred, times the factors, rotated and rounded. And its scales."""
    if x.is_cuda:
        from .triton.quantize import quantize_tokens

        tokens, launch = quantize_tokens(x, factors, gelu, centre)
        launch.run(x.device)
    else:
        tokens = reference_tokens(x.contiguous(), factors, gelu, centre)
    assert tokens.scale is not None
    return tokens.qdata, tokens.scale


@_tokens.register_fake
def _(x: Tensor, factors: Tensor, gelu: bool, centre: Tensor | None) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], 1, dtype=torch.float32)


@torch.library.custom_op("wansprint::int8_linear", mutates_args=())
def _linear(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: str, tile: str
) -> Tensor:
    """`tile` is one of TILES, or HOPPER. The dtype goes by its name, since AOTInductor would pass on another one."""
    if not x.is_cuda:
        return reference_linear(QuantizedWeight(x, x_scale), QuantizedWeight(weight, scale), bias, DTYPES[dtype])
    out = x.new_empty(len(x), len(weight), dtype=DTYPES[dtype])
    tensors = [t if t is None else t.contiguous() for t in (x, weight, x_scale, scale, bias, out)]
    if tile == HOPPER:
        from .triton import hopper_int8

        programs = torch.cuda.get_device_properties(x.device).multi_processor_count
        hopper_int8.launch(tensors, programs).run(x.device)
    else:
        from .triton import int8

        int8.launch(tensors, TILES[tile], tiles.capability(x.device)).run(x.device)
    return out


@_linear.register_fake
def _(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, dtype: str, tile: str) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=DTYPES[dtype])
