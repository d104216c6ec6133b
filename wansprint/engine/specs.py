"""Wan's graphs as the compiler takes them: their inputs, their limits, and the reference that checks a package."""

from collections import UserDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..compile.spec import Axis, GraphSpec, Input
from ..kernels import kitchen
from ..kernels.matmul import dequantized
from ..kernels.quantize import (
    FP8,
    NVFP4,
    empty_weight,
    named_parts,
    token_rotation,
    weight_in,
)
from ..wan import block
from ..wan.block import BlockConfig, Weights, with_rotation
from ..wan.config import WanConfig
from ..weights.centres import UNCENTRED

BATCH = Axis("batch", 4096, exported=2, checked=(1, 3))
FRAMES = Axis("frames", 4096, exported=3, checked=(2, 1))
HEIGHT = Axis("height", 2048, exported=10, checked=(6, 22), step=2)
WIDTH = Axis("width", 2048, exported=14, checked=(4, 34), step=2)
# Takes 1280×720×81 in one piece, and keeps the 14B model's widest activation within 32-bit indexing.
TOKENS = Axis("tokens", 81_920, exported=8190, checked=(77, 1031))
TIMESTEPS = Axis("timesteps", 4096, exported=5, checked=(2, 1))
PROMPT = Axis("prompt", 65_536, exported=512, checked=(33, 512))
IMAGE = Axis("image", 65_536, exported=257, checked=(19, 257))


class BlockSpecs(NamedTuple):
    before: GraphSpec
    after: GraphSpec
    middle: GraphSpec
    feed: GraphSpec
    matmul: GraphSpec
    """For the block's square layers."""

    @property
    def config(self) -> BlockConfig:
        return self.before.config

    def needed(self, split: bool) -> list[GraphSpec]:
        if not split:
            return [self.before, self.after]
        return [self.before, self.middle, self.feed, *([self.matmul] if self.config.kernel else [])]


def meta_weights(
    config: WanConfig,
    block_config: BlockConfig,
    dtype: torch.dtype,
    small_dtype: torch.dtype | None = None,
    nvfp4_layers: Collection[str] = (),
) -> dict[str, Tensor]:
    """What a block holds, on meta. Its norms, biases and modulation are in `small_dtype`, by default `dtype`."""
    weights = {}
    for name, shape in config.block_shapes.items():
        layer = name.removesuffix(".weight")
        if len(shape) != 2:
            weights[name] = torch.empty(shape, dtype=small_dtype or dtype, device="meta")
            continue
        own_dtype = NVFP4 if layer in nvfp4_layers else block_config.weight_dtype or dtype
        is_8_bit = own_dtype in (FP8, torch.int8)
        weights |= named_parts(
            layer,
            empty_weight(shape, own_dtype, "meta", own_dtype == torch.int8, is_8_bit and layer != UNCENTRED, is_8_bit),
        )
    return weights


def block_specs(config: BlockConfig, weights: Weights, dtype: torch.dtype) -> BlockSpecs:
    """For a block whose weights have these shapes and dtypes."""
    weights = {name: t for name, t in weights.items() if not name.endswith(".sample")}  # no graph reads those
    weights = with_rotation(weights, torch.device("meta"), dtype)
    width = weights["modulation"].shape[-1]
    x = Input("x", dtype, (TOKENS, width))
    attended = Input("attended", config.attention_dtype(dtype), (TOKENS, width))
    e = Input("e", dtype, (TIMESTEPS, 6, width))
    rows = Input("rows", torch.int32, (TOKENS,))
    freqs = Input("freqs", torch.float32, (TOKENS, width // config.heads // 2, 2, 2))
    contexts = [Input("context", dtype, (PROMPT, width))]
    if "cross_attn.k_img.weight" in weights:
        contexts.append(Input("image", dtype, (IMAGE, width)))
    weights |= {name.replace("self_attn.o.", "layer."): t for name, t in weights.items() if "self_attn.o." in name}
    least_rows = config.kernel.least_rows if config.kernel else 1

    def spec(function: Callable[..., Sequence[Tensor]], layers: tuple[str, ...], *activations: Input) -> GraphSpec:
        used = _inputs({name: t for name, t in weights.items() if name.startswith((*layers, "rotation"))})
        return GraphSpec(function, config, used, activations, _example, _unquantized, least_rows)

    qkv = ("modulation", "self_attn.q.", "self_attn.k.", "self_attn.v.", "self_attn.norm_")
    output = ("modulation", "self_attn.o.", "norm3.")
    return BlockSpecs(
        spec(block.before, qkv, x, e, rows, freqs),
        spec(block.after, (*output, "cross_attn.", "ffn."), x, attended, e, rows, *contexts),
        spec(block.middle, output, x, attended, e, rows),
        spec(block.feed, ("modulation", "ffn."), x, e, rows),
        spec(block.matmul, ("layer.",), x),
    )


def patch_embed_spec(width: int, channels: int, dtype: torch.dtype = torch.float32) -> GraphSpec:
    """ComfyUI keeps this layer in fp32."""
    weights = (Input("bias", dtype, (width,)), Input("weight", dtype, (width, channels, 1, 2, 2)))
    video = Input("video", dtype, (BATCH, channels, FRAMES, HEIGHT, WIDTH))
    # It is one matmul. torch.compile's Python wrapper cannot work out its sizes, which are twice a symbol.
    return GraphSpec(block.patch_embed, None, weights, (video,), backends=("aoti",))


def _inputs(weights: Weights) -> tuple[Input, ...]:
    return tuple(Input.like(name, weights[name]) for name in sorted(weights))


def _example(wanted: Input, sizes: Mapping[str, int], device: torch.device) -> Tensor:
    """Random values that keep every activation near 1."""
    shape = wanted.shape_at(sizes)
    if wanted.name == "rotation":
        return token_rotation(device, wanted.dtype)
    if wanted.name == "rows":
        return torch.randint(sizes[TIMESTEPS.name], shape, dtype=wanted.dtype, device=device)
    if wanted.name.endswith((".centre", ".offset")):  # an offset has to fit its weight and centre
        return torch.zeros(shape, dtype=wanted.dtype, device=device)
    if wanted.dtype == NVFP4:
        dense = torch.randn(shape[0], shape[1] * 16 // 9, device=device)
        return kitchen.to_nvfp4(dense, scale=torch.ones((), device=device)).qdata
    values = torch.randn(shape, device=device)
    if wanted.name.endswith((".scale", ".factors")):
        values = 0.01 + 0.005 * values.abs()
    elif wanted.dtype == torch.int8:
        values = (values * 32).round().clamp(-127, 127)
    elif wanted.name.endswith(".weight") and len(shape) == 2 and wanted.dtype != FP8:
        values /= shape[1] ** 0.5
    return values.to(wanted.dtype)


def _unquantized(spec: GraphSpec, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
    """In fp32, with the same weights and no rounding of activations."""
    precise = (t.float() if t.is_floating_point() else t for t in activations)
    return spec.function(replace(spec.config, kernel_name=None, kitchen_steps=()), Dequantized(weights), *precise)


class Dequantized(UserDict[str, Tensor]):
    """A block's weights in fp32. One at a time, since the card may be nearly full."""

    def __getitem__(self, name: str) -> Tensor:
        stored = self.data[name]
        return (
            dequantized(weight_in(self.data, name.removesuffix(".weight"))) if stored.itemsize == 1 else stored.float()
        )
