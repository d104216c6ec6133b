"""What a sampler needs beside the weights, and the sizes that are refused before it loads them.

The stock estimate, 14 GB at 720p, would push the weights out for nothing.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import comfy.model_management
from comfy.ldm.wan.model import WanModel
from comfy.model_base import BaseModel
from torch import Tensor

from ....wansprint.engine.memory import GAPS, BlockMemory, sampler_need
from ....wansprint.engine.runner import chunk_tokens
from ....wansprint.engine.specs import BATCH, FRAMES, HEIGHT, MOST_TOKENS, PROMPT, WIDTH
from ....wansprint.util.errors import WanSprintError, size_text
from ....wansprint.weights.plan import StreamingMemory
from ..compat.changes import changes_in_options, is_chunked_ffn
from ..compat.kernels import find_kernel_swap
from ..compat.xformers import foreign_override
from .blocks import Block
from .patcher import MetaPatcher
from .wan_model import WanMetaModel

# At its peak the stock block holds so many tensors of [tokens, width].
STOCK_COPIES = 11

ADVICE = "Choose a smaller size or fewer frames, or sample in context windows."


def tokens_of(latent_shape: Sequence[int]) -> int:
    """Counts the tokens of one sample."""
    *_, frames, height, width = latent_shape
    return frames * math.ceil(height / 2) * math.ceil(width / 2)


@dataclass(frozen=True)
class SamplerMemory:
    """Estimates a sampler's bytes. It replaces the model's `memory_required`, so it holds that model only weakly."""

    ways: tuple[tuple[BlockMemory, int], ...]
    """How the blocks may turn out to run, each with its largest chunk. It is empty for stock code."""
    row: int
    streaming: StreamingMemory
    stock: "weakref.ref[BaseModel] | None"
    """It is set for a model with tensors of its own, which only stock's estimate knows of."""

    @staticmethod
    def of(model: MetaPatcher, meta: WanMetaModel) -> "SamplerMemory":
        recipe = model.recipe
        dtype = model.plan.dtype
        ways = []
        if _is_on_graphs(model, meta):
            kinds = {recipe.block_kind(meta.config, block.index) for block in meta.our_blocks}
            for compiled, kind in product({False, recipe.compilation is not None}, kinds):
                config = recipe.block_config(meta.config, kind)
                memory = BlockMemory.of(meta.config, config, dtype, compiled)
                ways.append((memory, chunk_tokens(model.load_device, compiled, config.kernel)))
        is_plain = type(meta.net) is WanModel and not model.model.memory_usage_factor_conds
        streaming = model.new_store(converts=False).streaming_memory()
        stock = None if is_plain else weakref.ref(model.model)
        return SamplerMemory(tuple(ways), meta.config.width * dtype.itemsize, streaming, stock)

    def __call__(self, input_shape: Sequence[int], cond_shapes: Any = None) -> int:
        batch = input_shape[0]
        tokens = tokens_of(input_shape)
        x = batch * tokens * self.row
        model = self.stock and self.stock()
        if model:
            running = int(type(model).memory_required(model, input_shape, cond_shapes or {}))
        elif self.ways:
            running = max(way.usual_need(batch, tokens, chunk) for way, chunk in self.ways)
        else:
            running = int(GAPS * STOCK_COPIES * x) + self.streaming.sources
        return sampler_need(running, x, tokens, self.streaming)

    def least(self, input_shape: Sequence[int]) -> int:
        """Returns the bytes of one sample's tokens, Q, K and V. No chunking helps below that."""
        return 4 * tokens_of(input_shape) * self.row


def _is_on_graphs(model: MetaPatcher, meta: WanMetaModel) -> bool:
    """Guesses it before the patches are applied, so any patch on a block is taken to call for stock code."""
    swap = find_kernel_swap(model.options)
    is_overridden = foreign_override(model.options) not in (None, swap and swap.override)
    is_patched = any("blocks." in key and not is_chunked_ffn(patch) for key, patch in model.object_patches.items())
    if is_overridden or is_patched or model.injections or any(changes_in_options(model.options, set())):
        return False
    return model.recipe.replaces_blocks and all(type(block) is Block for block in meta.blocks)


def check_sizes(model: MetaPatcher, need: SamplerMemory, shape: Sequence[int], conds: Mapping[str, Any]) -> None:
    if len(shape) != 5:
        raise WanSprintError(f"Wan needs a video latent, with 5 axes, and this one has {len(shape)}.")
    batch, _, frames, height, width = shape
    # With context windows the model sees one at a time. Their own wrapper may come before or after this one.
    frames = min(frames, getattr(model.model_options.get("context_handler"), "context_length", frames))
    shape = (frames, height, width)
    prompts = [cond.get("cross_attn") for side in conds.values() for cond in side or ()]
    sizes = {
        "samples in its batch": (batch, BATCH.most // 2),  # cfg doubles it
        "latent frames": (frames, FRAMES.most),
        "latent rows": (height, HEIGHT.most),
        "latent columns": (width, WIDTH.most),
        "tokens": (tokens_of(shape), MOST_TOKENS),
        "tokens in a prompt": (max((p.shape[1] for p in prompts if isinstance(p, Tensor)), default=0), PROMPT.most),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            raise WanSprintError(f"This video has {size:,} {what}, and WanSprint's limit is {most:,}. {ADVICE}")
    least = need.least(shape)
    total = comfy.model_management.get_total_memory(model.load_device)
    if least > total:
        raise WanSprintError(
            f"This video's {tokens_of(shape):,} tokens need over {size_text(least)} with no weights loaded, "
            f"and {model.load_device} has {size_text(total)}. {ADVICE}"
        )
