"""Stock ComfyUI's own kernels and formats, which are in its library comfy-kitchen. None of them needs Triton."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..util.quality import relative_error
from .quantize import FP8, FP8_MAX, NVFP4, SMALLEST_PEAK, QuantizedWeight, group_size
from .select import selector

NVFP4_LAYOUT, INT8_LAYOUT = "TensorCoreNVFP4Layout", "TensorWiseINT8Layout"
NVFP4_MAX = 6 * FP8_MAX
WORST_ERROR = 0.02


def _library() -> Any:
    import comfy_kitchen.tensor

    return comfy_kitchen


def tensor_scale(x: Tensor, largest: float) -> Tensor:
    """One for all of x. A power of two, so that a token is rounded the same way whichever others come with it."""
    return (torch.linalg.vector_norm(x, torch.inf).float().clamp_min(SMALLEST_PEAK) / largest).log2().ceil().exp2()


def fp8_tokens(x: Tensor) -> QuantizedWeight:
    scale = tensor_scale(x, FP8_MAX)
    return QuantizedWeight(_library().quantize_per_tensor_fp8(x.contiguous(), scale, FP8), scale)


@torch.library.custom_op("wansprint::convrot_linear", mutates_args=())
def _convrot_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    folds_gelu = gelu and _takes_activation()
    x = F.gelu(x, approximate="tanh") if gelu and not folds_gelu else x
    more = {"input_act": "gelu_tanh"} if folds_gelu else {}
    return _library().int8_linear(x, weight, scale, bias, x.dtype, True, group_size(x.shape[1]), **more).contiguous()


@functools.cache
def _takes_activation() -> bool:
    return "input_act" in inspect.signature(_library().int8_linear).parameters


@torch.library.custom_op("wansprint::nvfp4_linear", mutates_args=())
def _nvfp4_linear(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    tokens = _library().tensor.QuantizedTensor.from_float(x.contiguous(), NVFP4_LAYOUT, scale=x_scale)
    bias = None if bias is None else bias.to(x.dtype)
    return F.linear(tokens, _nvfp4_tensor(QuantizedWeight(weight, scale), x.dtype), bias).contiguous()


_convrot_linear.register_fake(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
_nvfp4_linear.register_fake(lambda x, _, weight, *rest: x.new_empty(x.shape[0], weight.shape[0]))


def format_of(source: Any) -> torch.dtype | None:
    """NVFP4 or INT8, for a loader's tensor whose bytes our layers can take as they are."""
    layout = getattr(source, "_layout_cls", None)
    if layout == NVFP4_LAYOUT and not any(size % 128 for size in source.shape):  # others are padded
        return NVFP4
    is_rotated = layout == INT8_LAYOUT and getattr(source._params, "convrot", False)
    return torch.int8 if is_rotated and source._params.convrot_groupsize == group_size(source.shape[1]) else None


def as_stored(source: Any) -> QuantizedWeight:
    """NVFP4's codes and then its blocks' scales share one tensor."""
    qdata, rows = source._qdata, source.shape[0]
    if source._layout_cls == NVFP4_LAYOUT:
        qdata = torch.cat([qdata.flatten(), source._params.block_scale.view(NVFP4).flatten()]).view(rows, -1)
    return QuantizedWeight(qdata.detach(), source._params.scale.detach().float().reshape(-1, 1).expand(rows, 1).clone())


def to_nvfp4(weight: Tensor, seed: int = 0, scale: Tensor | None = None) -> QuantizedWeight:
    """With a seed, ComfyUI rounds at random. That is what keeps a LoRA on so coarse a grid."""
    settings = {"scale": "recalculate" if scale is None else scale, "stochastic_rounding": seed}
    # Its GPU kernel takes 16 bits.
    weight = weight.bfloat16() if weight.is_cuda and not seed else weight
    return as_stored(_library().tensor.QuantizedTensor.from_float(weight, NVFP4_LAYOUT, **settings))


def from_nvfp4(weight: QuantizedWeight) -> Tensor:
    return _nvfp4_tensor(weight, torch.float32).dequantize()


def _nvfp4_tensor(weight: QuantizedWeight, dtype: torch.dtype) -> Any:
    assert weight.scale is not None
    rows, columns = len(weight.qdata), weight.qdata.shape[1] * 16 // 9
    codes, block_scale = (part.view(rows, -1) for part in weight.qdata.flatten().split(rows * columns // 2))
    tensors = _library().tensor
    params = tensors.TensorCoreNVFP4Layout.Params(
        scale=weight.scale[0, 0], orig_dtype=dtype, orig_shape=(rows, columns), block_scale=block_scale.view(FP8)
    )
    return tensors.QuantizedTensor(codes, NVFP4_LAYOUT, params)


def modulated_norm(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """LayerNorm(x) × (1 + scale) + shift, in one pass."""
    return _library().adaln(x.contiguous(), scale, shift, eps)


def rope(x: Tensor, freqs: Tensor) -> Tensor:
    """x [L, C] and freqs [L, D/2, 2, 2], in one pass."""
    return _library().apply_rope1(x.unflatten(1, (-1, 2 * freqs.shape[1]))[None], freqs[None, :, None])[0].flatten(1)


def working_steps(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """The names of those two that can serve uncompiled blocks here."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return ()

    def error(step: Callable[..., Tensor]) -> float:
        x, scale, shift = torch.randn(3, 49, 256, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        if step is rope:
            freqs = scale.float().view(-1, 64, 2, 2)
            return relative_error(rope(x, freqs), (freqs[:, None] @ x.float().view(-1, 2, 64, 2, 1)).flatten(1))
        pairs = ((scale, shift), (scale[:1], shift[:1]))
        expected = torch.stack([F.layer_norm(x.float(), (256,), eps=1e-6) * (1 + a) + b for a, b in pairs])
        return relative_error(torch.stack([modulated_norm(x, a, b, 1e-6) for a, b in pairs]), expected)

    return tuple(
        step.__name__
        for step in (modulated_norm, rope)
        if selector.probe((step, device, dtype), device, functools.partial(error, step), WORST_ERROR).failure is None
    )
