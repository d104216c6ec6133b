"""What a sampler needs beside the weights, and the sizes that are refused before it loads them.

The stock estimate, 14 GB at 720p, would push the weights out for nothing.
"""

import logging
import math
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import comfy.model_management
import torch
from comfy.ldm.wan.model import WanModel
from comfy.model_base import BaseModel
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor

from ....wansprint.engine.memory import GAPS, BlockMemory
from ....wansprint.engine.reporter import Topic
from ....wansprint.engine.runner import chunk_tokens
from ....wansprint.engine.specs import BATCH, FRAMES, HEIGHT, PROMPT, WIDTH
from ....wansprint.util.errors import WanSprintError, size_text
from ....wansprint.weights.formats import WeightFormat
from ....wansprint.weights.streaming import group_of
from ..compat.changes import in_options, is_needless
from ..compat.kernels import swap_in
from ..compat.xformers import foreign_override
from .blocks import Block

if TYPE_CHECKING:
    from .patcher import MetaPatcher

# The stock block's peak, in tensors of [tokens, width].
STOCK_COPIES = 11
# Bytes a weight while a layer is converted: the fp32 sum and a 16-bit result, or the temporaries of rounding, and
# those of decoding.
PLAIN_WORK, ROUNDING_WORK, DECODING_WORK = 6, 16, 8
# The prompt and the libraries' workspaces, and for each token RoPE's table and a sampler's copies of the latents.
MARGIN, TOKEN_BYTES = 256 << 20, 6 << 10

# 1920×1088 with 1025 frames. Attention's time grows with the square, and is then an hour a step on the fastest cards.
MOST_TOKENS = 1 << 21
ADVICE = "Choose a smaller size or fewer frames, or sample in context windows."


def tokens_of(latent_shape: Sequence[int]) -> int:
    """In one sample."""
    *_, frames, height, width = latent_shape
    return frames * math.ceil(height / 2) * math.ceil(width / 2)


@dataclass(frozen=True)
class SamplerMemory:
    """It replaces the meta model's `memory_required`, so it holds that model only weakly."""

    ways: tuple[tuple[BlockMemory, int], ...]
    """How the blocks may turn out to run, each with its largest chunk. Empty for stock code."""
    row: int
    sources: int
    """The bytes of one streamed block's sources."""
    results: int
    work: int
    stock: "weakref.ref[BaseModel] | None"
    """For a model with tensors of its own, which only stock's estimate knows of."""

    @staticmethod
    def of(model: "MetaPatcher") -> "SamplerMemory":
        meta_model, runtime = model.model, model.own_runtime()
        formats = {layer: layer.weight_format(model.recipe) for layer in meta_model.linears}
        sizes: Counter[str] = Counter()
        for layer in formats:
            sizes[group_of(layer.name)] += layer.file_size * ("blocks." in layer.name)
        [(largest, source_bytes)] = sizes.most_common(1)
        block = [layer for layer in formats if group_of(layer.name) == largest]
        deltas = (delta for layer in block for delta in runtime.spec(layer.key, runtime.dtype).deltas)
        source_bytes += sum(tensor.nbytes for delta in deltas for tensor in delta.tensors)
        results = sum(layer.weight.numel() * _result_bytes(formats[layer], runtime.dtype) for layer in block)
        work = max(layer.weight.numel() * _work_bytes(formats[layer], layer.in_file) for layer in formats)
        ways = []
        for compiled in {False, model.recipe.compilation is not None} if _is_on_graphs(model) else ():
            for quantized in {block.is_quantized(model.recipe) for block in meta_model.blocks}:
                block_config = model.recipe.block_config(meta_model.config, quantized)
                memory = BlockMemory.of(meta_model.config, block_config, runtime.dtype, compiled)
                ways.append((memory, chunk_tokens(runtime.device, compiled, block_config.kernel)))
        plain = type(meta_model.diffusion_model) is WanModel and not meta_model.memory_usage_factor_conds
        row = meta_model.diffusion_model.dim * runtime.dtype.itemsize
        return SamplerMemory(tuple(ways), row, source_bytes, results, work, None if plain else weakref.ref(meta_model))

    @property
    def streaming(self) -> int:
        """The running block's weights, and the next one's sources."""
        return self.results + self.sources

    def __call__(self, input_shape: Sequence[int], cond_shapes: Any = None) -> int:
        batch, tokens = input_shape[0], tokens_of(input_shape)
        x = batch * tokens * self.row
        if meta_model := self.stock and self.stock():
            running = int(type(meta_model).memory_required(meta_model, input_shape, cond_shapes or {}))
        elif self.ways:  # they take one sample at a time, and then stack the results
            one = max(way.reserve(tokens, way.usual(tokens, chunk)) for way, chunk in self.ways)
            running = x + max(2 * x, x - x // batch + one)
        else:
            running = int(GAPS * STOCK_COPIES * x) + self.sources
        return max(running, x + self.sources + self.work) + self.streaming + MARGIN + TOKEN_BYTES * tokens

    def least(self, input_shape: Sequence[int]) -> int:
        """No split helps below this: the tokens, Q, K and V of one sample."""
        return 4 * tokens_of(input_shape) * self.row


def _result_bytes(format: WeightFormat, dtype: torch.dtype) -> int:
    return 1 if format.quantizes_input else dtype.itemsize + (format is WeightFormat.FP8_STORED)


def _work_bytes(format: WeightFormat, in_file: WeightFormat) -> int:
    decoding = DECODING_WORK if in_file is WeightFormat.PACKED else 0
    return decoding + (PLAIN_WORK if format is WeightFormat.PLAIN else ROUNDING_WORK)


def _is_on_graphs(model: "MetaPatcher") -> bool:
    """Before the patches are applied, so any on a block is taken to call for stock code."""
    options, swap = model.options, swap_in(model.options)
    is_overridden = foreign_override(options) not in (None, swap and swap.override)
    is_patched = any("blocks." in key and not is_needless(patch) for key, patch in model.object_patches.items())
    if is_overridden or is_patched or model.injections or any(in_options(options, set())):
        return False
    return model.recipe.replaces_blocks and all(type(block) is Block for block in model.model.blocks)


def prepare_sampling(
    run: WrapperExecutor,
    model: "MetaPatcher",
    shape: Sequence[int],
    conds: Mapping[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    need = SamplerMemory.of(model)
    try:
        _check_sizes(model, need, shape, conds)
    except WanSprintError as error:
        model.reporter.say(Topic.GENERAL, str(error), logging.ERROR)
        raise
    model.model.memory_required, model.runtime.streaming = need, need.streaming
    model.runtime.loads_for_sampler = True
    try:
        return run(model, shape, conds, *args, **kwargs)
    finally:
        model.runtime.loads_for_sampler = False


def _check_sizes(model: "MetaPatcher", need: SamplerMemory, shape: Sequence[int], conds: Mapping[str, Any]) -> None:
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
    if (least := need.least(shape)) > (total := comfy.model_management.get_total_memory(model.load_device)):
        raise WanSprintError(
            f"This video's {tokens_of(shape):,} tokens need over {size_text(least)} with no weights loaded, "
            f"and {model.load_device} has {size_text(total)}. {ADVICE}"
        )
