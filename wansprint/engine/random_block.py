"""A block with random weights, to time where there is no model."""

from functools import partial

import torch
from torch import Tensor

from ..wan.block import rotations
from ..wan.config import WanConfig
from ..weights.centres import CONTEXT_BIASES, TIME_BIAS
from ..weights.convert import WeightSpec
from .builder import BlockKind, Engine

PROMPT_TOKENS, IMAGE_TOKENS = 512, 257


def random_weights(config: WanConfig, dtype: torch.dtype) -> dict[str, Tensor]:
    """In RAM. They keep every activation near 1."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return {
        name: (normal(shape) / shape[-1] ** 0.5 + ("norm" in name and "weight" in name)).to(dtype)
        for name, shape in config.block_shapes.items()
    }


def converted(weights: dict[str, Tensor], engine: Engine, kind: BlockKind) -> dict[str, Tensor]:
    """On the engine's device, as that kind of block takes them."""
    flat = engine.flat_weights(kind)
    outside = dict.fromkeys(CONTEXT_BIASES.values(), torch.zeros(engine.config.width))
    outside[TIME_BIAS] = torch.zeros(6 * engine.config.width)
    sources = {name: WeightSpec(name, t, t.dtype) for name, t in (weights | outside).items()}
    return flat.unpack(flat.pack("", sources, engine.device))


def random_inputs(
    tokens: int, width: int, heads: int, image: bool, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """x, e, freqs, the prompt, and with `image` the image's tokens. The same in each call."""
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    contexts = [normal(1, count, width) for count in (PROMPT_TOKENS, IMAGE_TOKENS)[: 1 + image]]
    freqs = rotations(normal(1, tokens, width // heads // 2))
    return normal(1, tokens, width), normal(1, 1, 6, width) / 2, freqs, *contexts
