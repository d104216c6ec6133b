"""Wan's graphs as the compiler takes them: their inputs, their limits, and the reference that checks a package."""

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..compile.spec import Axis, GraphSpec, Input
from ..wan.config import WanConfig
from ..weights.centres import is_centred
from . import block
from .block import BlockConfig, Weights

BATCH = Axis("batch", 4096, exported=2, checked=(1, 3))
FRAMES = Axis("frames", 4096, exported=3, checked=(2, 1))
HEIGHT = Axis("height", 2048, exported=10, checked=(6, 22), step=2)
WIDTH = Axis("width", 2048, exported=14, checked=(4, 34), step=2)
# This takes 1280×720×81 in one piece, and keeps the 14B model's widest activation within 32-bit indexing.
TOKENS = Axis("tokens", 81_920, exported=8190, checked=(77, 1031))
TIMESTEPS = Axis("timesteps", 4096, exported=5, checked=(2, 1))
PROMPT = Axis("prompt", 65_536, exported=512, checked=(33, 512))
IMAGE = Axis("image", 65_536, exported=257, checked=(19, 257))
# This is 1920×1088 with 1025 frames, where attention takes an hour a step on the fastest cards.
MOST_TOKENS = 1 << 21


class BlockSpecs(NamedTuple):
    before: GraphSpec
    after: GraphSpec
    middle: GraphSpec
    feed: GraphSpec
    matmul: GraphSpec
    """It serves any one of the block's square layers."""

    @property
    def config(self) -> BlockConfig:
        return self.before.config

    def needed(self, split: bool) -> list[GraphSpec]:
        if not split:
            return [self.before, self.after]
        graphs = [self.before, self.middle, self.feed]
        return [*graphs, self.matmul] if self.config.kernel else graphs


def meta_weights(
    config: WanConfig, block_config: BlockConfig, dtype: torch.dtype, small_dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Makes a block's weights on the meta device. Norms, biases and modulation are in `small_dtype`, if given."""
    meta = torch.device("meta")
    weights = {}
    for name, shape in config.block_shapes.items():
        if len(shape) != 2:
            weights[name] = torch.empty(shape, dtype=small_dtype or dtype, device=meta)
        elif block_config.kernel_name is None:
            weights[name] = torch.empty(shape, dtype=dtype, device=meta)
        else:
            layer = name.removesuffix(".weight")
            format, _ = block_config.matmul_of(layer)
            weights |= format.empty(shape, meta, is_centred(name, format)).named(layer) | format.constants(meta, dtype)
    return weights


def block_specs(config: BlockConfig, weights: Weights, dtype: torch.dtype) -> BlockSpecs:
    """Describes the graphs of a block whose weights have these shapes and dtypes."""
    weights = {name: t for name, t in weights.items() if not name.endswith(".sample")}  # no graph reads those
    constants = config.format.constant_names if config.format else ()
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
        used = _inputs({name: t for name, t in weights.items() if name.startswith((*layers, *constants))})
        return GraphSpec(function, config, used, activations, _Examples(config, dtype), _unquantized, least_rows)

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
    """Describes the graph of the patch embedding, which ComfyUI keeps in fp32."""
    weights = (Input("bias", dtype, (width,)), Input("weight", dtype, (width, channels, 1, 2, 2)))
    video = Input("video", dtype, (BATCH, channels, FRAMES, HEIGHT, WIDTH))
    # It is one matmul. torch.compile's Python wrapper cannot work out its sizes, which are twice a symbol.
    return GraphSpec(block.patch_embed, None, weights, (video,), backends=("aoti",))


def _inputs(weights: Weights) -> tuple[Input, ...]:
    return tuple(Input.like(name, weights[name]) for name in sorted(weights))


@dataclass(frozen=True)
class _Examples:
    """Makes random inputs for a block's graphs that keep every activation near 1."""

    config: BlockConfig
    dtype: torch.dtype

    def __call__(self, wanted: Input, sizes: Mapping[str, int], device: torch.device) -> Tensor:
        shape = wanted.shape_at(sizes)
        if wanted.name == "rows":
            return torch.randint(sizes[TIMESTEPS.name], shape, dtype=wanted.dtype, device=device)
        layer, _, part = wanted.name.rpartition(".")
        is_weight = part == "weight" and len(shape) == 2
        if self.config.format and wanted.name in self.config.format.constant_names:
            return self.config.format.constants(device, self.dtype)[wanted.name]
        if self.config.format and layer and (is_weight or part not in ("weight", "bias")):
            return self.config.matmul_of(layer)[0].example(part, shape, wanted.dtype, device)
        values = torch.randn(shape, device=device)
        return (values / shape[1] ** 0.5 if is_weight else values).to(wanted.dtype)


def _unquantized(spec: GraphSpec, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
    """Runs a graph in fp32, with the same weights and no rounding of activations."""
    precise = (t.float() if t.is_floating_point() else t for t in activations)
    config = replace(spec.config, kernel_name=None, kitchen_steps=())
    return spec.function(config, Dequantized(spec.config, weights), *precise)


class Dequantized(UserDict[str, Tensor]):
    """A block's weights in fp32. Each is made when it is read, since the card may be nearly full."""

    def __init__(self, config: BlockConfig, weights: Weights) -> None:
        super().__init__(weights)
        self._config = config

    def __getitem__(self, name: str) -> Tensor:
        stored = self.data[name]
        if name.endswith(".weight") and stored.ndim == 2:
            return self._config.weight_of(self.data, name.removesuffix(".weight")).dequantize()
        return stored.float()
