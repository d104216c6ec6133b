"""The graphs. They run eagerly as they stand, and are what AOTInductor compiles.

Weights are arguments, under the model's own names. A block's graphs take one sample and treat each token alone:

    x [L, C]          the tokens
    e [T, 6, C]       the timestep's modulation, one row for the video or one for each frame
    rows [L]          which row of `e` each token takes
    freqs [L, D/2, 2, 2]   RoPE's rotation for each pair of a head's D channels
    contexts [S, C]   the prompt, and in Wan 2.1 image to video also the image's tokens
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.exact import attend
from ..quantize.fp8 import Matrix, linear, quantize_rows
from .parts import for_compiler, part

Weights = Mapping[str, Tensor]
LOWEST_GELU = -0.171
# What ends the names of a context's layers, and what its two parts are called.
CONTEXTS = (("", "prompt", "cross-attention"), ("_img", "image", "image attention"))


@dataclass(frozen=True)
class BlockConfig:
    heads: int
    eps: float
    fp8: bool
    """Each linear layer has a `.scale` beside its codes, and its input is quantized per token."""

    def attention_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Self-attention's. After FP8 products, fp16's extra bits hold only noise, and bf16 is 3% faster on an H100."""
        return torch.bfloat16 if self.fp8 and dtype == torch.float16 else dtype


def stem(_: None, w: Weights, video: Tensor) -> tuple[Tensor]:
    """Patch embedding: [B, channels, F, H, W] -> [B, F, H/2, W/2, C]. A 1×2×2 kernel at that stride is a product."""
    patches = video.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).permute(0, 2, 3, 5, 1, 4, 6).flatten(4)
    return (F.linear(patches, w["weight"].flatten(1), w["bias"]),)


def before(config: BlockConfig, w: Weights, x: Tensor, e: Tensor, rows: Tensor, freqs: Tensor) -> tuple[Tensor, ...]:
    """Up to self-attention: Q, K and V, each [L, C]."""
    dtype = config.attention_dtype(x.dtype)
    with part("self-attention norm"):
        shift, scale = (_modulation(w, e, rows, i) for i in (0, 1))
        h = _operand(config, torch.addcmul(shift, _layer_norm(config, x), 1 + scale), x.dtype)
    q, k = (_rotated(config, w, h, letter, freqs, dtype) for letter in "qk")
    with part("self-attention V"):
        return q, k, _project(w, "self_attn.v", h).to(dtype)


def after(
    config: BlockConfig, w: Weights, x: Tensor, attended: Tensor, e: Tensor, rows: Tensor, *contexts: Tensor
) -> tuple[Tensor]:
    """From self-attention's result [L, C] to the block's."""
    x = _add_attended(config, w, x, attended, e, rows)
    return feed(config, w, _add_cross_attention(config, w, x, contexts), e, rows)


def middle(config: BlockConfig, w: Weights, x: Tensor, attended: Tensor, e: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """`after` up to cross-attention: the tokens, and cross-attention's input."""
    x = _add_attended(config, w, x, attended, e, rows)
    with part("cross-attention norm"):
        return x, _norm3(config, w, x).to(x.dtype)


def feed(config: BlockConfig, w: Weights, x: Tensor, e: Tensor, rows: Tensor) -> tuple[Tensor]:
    """`after` from cross-attention on."""
    dtype = x.dtype
    with part("feed-forward norm"):
        h = torch.addcmul(_modulation(w, e, rows, 3), _layer_norm(config, x), 1 + _modulation(w, e, rows, 4))
        operand = _operand(config, h, dtype)
    with part("feed-forward up"):
        h = _project(w, "ffn.0", operand)
    with part("feed-forward GELU"):
        # The scale comes from a bound on GELU, which spares computing it once more only to find each row's largest.
        operand = _operand(config, _gelu(h), dtype, bound=h.clamp_min(LOWEST_GELU) if config.fp8 else None)
    with part("feed-forward down"):
        return (torch.addcmul(x, _project(w, "ffn.2", operand), _modulation(w, e, rows, 5)).to(dtype),)


def product(config: BlockConfig, w: Weights, x: Tensor) -> tuple[Tensor]:
    """One linear layer, for the host's code between `middle` and `feed`."""
    return (_project(w, "layer", _operand(config, x, x.dtype)).to(x.dtype),)


def _rotated(config: BlockConfig, w: Weights, h: Matrix, letter: str, freqs: Tensor, dtype: torch.dtype) -> Tensor:
    with part(f"self-attention {letter.upper()}"):
        y = _project(w, f"self_attn.{letter}", h)
    with part(f"{letter.upper()} norm and RoPE"):
        y = _rms_norm(config, y, w[f"self_attn.norm_{letter}.weight"])
        return _rope(y, freqs).to(dtype)


def _add_attended(config: BlockConfig, w: Weights, x: Tensor, attended: Tensor, e: Tensor, rows: Tensor) -> Tensor:
    with part("self-attention output"):
        y = _project(w, "self_attn.o", _operand(config, attended, x.dtype))
        return _stored(torch.addcmul(x, y, _modulation(w, e, rows, 2)).to(x.dtype))


def _norm3(config: BlockConfig, w: Weights, x: Tensor) -> Tensor:
    return torch.addcmul(w["norm3.bias"], _layer_norm(config, x), w["norm3.weight"])


def _add_cross_attention(config: BlockConfig, w: Weights, x: Tensor, contexts: Sequence[Tensor]) -> Tensor:
    dtype = x.dtype
    with part("cross-attention norm"):
        h = _operand(config, _norm3(config, w, x), dtype)
    with part("cross-attention Q"):
        q = _rms_norm(config, _project(w, "cross_attn.q", h), w["cross_attn.norm_q.weight"]).to(dtype)
    results = []
    for (kind, source, name), context in zip(CONTEXTS, contexts, strict=False):
        with part(f"{source} K and V"):
            h = _operand(config, context, dtype)
            k = _rms_norm(config, _project(w, f"cross_attn.k{kind}", h), w[f"cross_attn.norm_k{kind}.weight"]).to(dtype)
            v = _project(w, f"cross_attn.v{kind}", h).to(dtype)
        with part(name):
            results.append(attend(q, k, v, config.heads))
    with part("cross-attention output"):
        y = _project(w, "cross_attn.o", _operand(config, reduce(torch.add, results), dtype))
        return _stored((x + y).to(dtype))


def _operand(config: BlockConfig, x: Tensor, dtype: torch.dtype, bound: Tensor | None = None) -> Matrix:
    values, scale = quantize_rows(x, bound) if config.fp8 else Matrix(x.to(dtype))
    return Matrix(_stored(values), scale)


def _stored(x: Tensor) -> Tensor:
    """The same tensor. Inductor writes it to memory once, where it would compute it again for each reader."""
    return x.as_strided(x.shape, x.stride()) if for_compiler() else x


def _project(w: Weights, layer: str, x: Matrix) -> Tensor:
    return linear(x, Matrix(w[f"{layer}.weight"], w.get(f"{layer}.scale")), w[f"{layer}.bias"])


def _modulation(w: Weights, e: Tensor, rows: Tensor, index: int) -> Tensor:
    return (e[:, index].float() + w["modulation"][0, index]).index_select(0, rows)


def _layer_norm(config: BlockConfig, x: Tensor) -> Tensor:
    x = x.float()
    if not for_compiler():
        return F.layer_norm(x, x.shape[-1:], eps=config.eps)
    # Two plain sums. Inductor's own one-pass variance divides at every element, and is slower.
    x = x - x.mean(-1, keepdim=True)
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + config.eps)


def _rms_norm(config: BlockConfig, x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), config.eps)


def _gelu(x: Tensor) -> Tensor:
    if not for_compiler():
        return F.gelu(x, approximate="tanh")
    # The same function, by 1 + tanh(u) = 2 sigmoid(2u). A GPU has an instruction for exp, and none for exact tanh.
    x = x.float()
    return x * torch.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


def _rope(x: Tensor, freqs: Tensor) -> Tensor:
    pairs = x.unflatten(-1, (-1, freqs.shape[1], 1, 2))
    return torch.addcmul(freqs[:, None, ..., 0] * pairs[..., 0], freqs[:, None, ..., 1], pairs[..., 1]).flatten(1)
