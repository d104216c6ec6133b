"""Wan's transformer as a function of its weights, so that a LoRA is trained by adding it to them."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wansprint.wan.config import count_blocks

from ...random_wan import Size, Tensors, shapes
from ..text import TOKENS

HEAD, EPS = 128, 1e-6
PROMPT_TOKENS = 8
"""The last of them stands for all the padding from there on."""


def initial_weights(size: Size, device: torch.device) -> Tensors:
    weights = {}
    for name, shape in shapes(size).items():
        if not name.endswith(".weight"):
            weights[name] = torch.zeros(shape)
        elif len(shape) == 1:
            weights[name] = torch.ones(shape)
        else:
            small = name.endswith((".o.weight", "ffn.2.weight", "head.weight", "time_projection.1.weight"))
            weights[name] = torch.randn(shape) * (0.1 if small else 1) / math.prod(shape[1:]) ** 0.5
    for block in (f"blocks.{i}" for i in range(size.blocks)):
        weights[f"{block}.modulation"][0, [2, 5]] = 1
        # With RoPE, equal biases give each head a liking for near tokens, which a short training is slow to find.
        weights[f"{block}.self_attn.q.bias"] = 0.7 * torch.randn(size.width)
        weights[f"{block}.self_attn.k.bias"] = weights[f"{block}.self_attn.q.bias"].clone()
    return {name: weight.to(device) for name, weight in weights.items()}


def velocity(w: Tensors, noisy: Tensor, image: Tensor, sigma: Tensor, prompt: Tensor) -> Tensor:
    """`noisy` and `image` are latents [B, 16, F, H, W], `sigma` is [B] and `prompt` is [B, PROMPT_TOKENS, 4096].

    A text-to-video Wan does not look at the image.
    """
    batch, _, frames, height, width = noisy.shape
    mask = F.pad(torch.ones_like(noisy[:, :4, :1]), (0, 0, 0, 0, 0, frames - 1))
    channels = torch.cat([noisy, mask, image], 1)[:, : w["patch_embedding.weight"].shape[1]]
    patches = channels.reshape(batch, -1, frames, height // 2, 2, width // 2, 2)
    patches = patches.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)
    x = _linear(w, "patch_embedding", patches).float()

    angles = 1000 * sigma[:, None, None] * 10_000 ** -(torch.arange(128, device=x.device) / 128)
    time = torch.cat([angles.cos(), angles.sin()], -1)
    time = _linear(w, "time_embedding.2", F.silu(_linear(w, "time_embedding.0", time)))
    e = _linear(w, "time_projection.1", F.silu(time)).view(batch, 6, -1)
    context = _linear(w, "text_embedding.2", F.gelu(_linear(w, "text_embedding.0", prompt), approximate="tanh"))
    rotation = _rotation(frames, height // 2, width // 2, x.device)
    block = _compiled_block() if x.is_cuda and torch.is_grad_enabled() else _block
    for prefix in (f"blocks.{i}." for i in range(count_blocks(w, "blocks"))):
        own = {name.removeprefix(prefix): weight for name, weight in w.items() if name.startswith(prefix)}
        x = block(own, x, e, rotation, context)

    x = _linear(w, "head.head", _modulated(x, *(w["head.modulation"] + time).chunk(2, 1))).float()
    return x.view(batch, frames, height // 2, width // 2, 2, 2, -1).permute(0, 6, 1, 2, 4, 3, 5).reshape(noisy.shape)


def _block(w: Tensors, x: Tensor, e: Tensor, rotation: Tensor, context: Tensor) -> Tensor:
    shift, scale, gate, feed_shift, feed_scale, feed_gate = (w["modulation"] + e).chunk(6, 1)
    h = _modulated(x, shift, scale)
    q, k, v = _heads(w, "self_attn", h, h)
    y = F.scaled_dot_product_attention(_rotated(q, rotation), _rotated(k, rotation), v)
    x = x + gate * _linear(w, "self_attn.o", y.transpose(1, 2).flatten(2))

    h = F.layer_norm(x, x.shape[-1:], w["norm3.weight"], w["norm3.bias"], EPS)
    q, k, v = _heads(w, "cross_attn", h, context)
    padding = (torch.arange(PROMPT_TOKENS, device=x.device) == PROMPT_TOKENS - 1) * math.log(TOKENS - PROMPT_TOKENS + 1)
    y = (q @ k.mT / HEAD**0.5 + padding).softmax(-1) @ v
    x = x + _linear(w, "cross_attn.o", y.transpose(1, 2).flatten(2))

    h = F.gelu(_linear(w, "ffn.0", _modulated(x, feed_shift, feed_scale)), approximate="tanh")
    return x + feed_gate * _linear(w, "ffn.2", h)


@functools.cache
def _compiled_block() -> torch.nn.Module:
    return torch.compile(_block, dynamic=False)  # type: ignore[return-value]


def _linear(w: Tensors, layer: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{layer}.weight"].flatten(1), w[f"{layer}.bias"])


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def _heads(w: Tensors, layer: str, queries: Tensor, keys: Tensor) -> list[Tensor]:
    """Q, K and V, each [B, heads, tokens, HEAD]."""
    q, k = (
        F.rms_norm(_linear(w, f"{layer}.{letter}", x).float(), x.shape[-1:], w[f"{layer}.norm_{letter}.weight"], EPS)
        for letter, x in (("q", queries), ("k", keys))
    )
    return [x.unflatten(-1, (-1, HEAD)).transpose(1, 2) for x in (q, k, _linear(w, f"{layer}.v", keys))]


def _rotation(frames: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """RoPE's cosines and sines, [2, tokens, HEAD / 2]."""
    places = torch.meshgrid(*(torch.arange(size, device=device) for size in (frames, rows, columns)), indexing="ij")
    rates = (10_000 ** -(torch.arange(pairs, device=device) / pairs) for pairs in (22, 21, 21))
    angles = torch.cat([place.reshape(-1, 1) * rate for place, rate in zip(places, rates, strict=True)], 1)
    return torch.stack([angles.cos(), angles.sin()])


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    (a, b), (cosine, sine) = x.unflatten(-1, (-1, 2)).unbind(-1), rotation
    return torch.stack([a * cosine - b * sine, a * sine + b * cosine], -1).flatten(-2)
