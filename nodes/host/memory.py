"""What a sampler needs beside the weights. The stock estimate, 14 GB at 720p, would push them out for nothing."""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from comfy.ldm.wan.model import WanModel
from comfy.model_base import BaseModel

from ...wansprint.load.budget import group_of
from ...wansprint.model.block import chunk_tokens
from ...wansprint.model.footprint import GAPS, Footprint
from ...wansprint.quantize.plan import Form
from .blocks import INNER_PATCHES, Block
from .shell_patcher import ShellPatcher
from .toggle import foreign_override

# The stock block's peak, in tensors of [tokens, width].
STOCK_COPIES = 11
# Bytes a weight while a layer is on its trip: the fp32 sum and a 16-bit result, or the temporaries of rounding, and
# those of decoding.
PLAIN_WORK, ROUNDING_WORK, DECODING_WORK = 6, 16, 8
# The prompt and the libraries' workspaces, and for each token RoPE's table and a sampler's copies of the latents.
MARGIN, TOKEN_BYTES = 256 << 20, 6 << 10


def tokens_of(latent_shape: Sequence[int]) -> int:
    """In one sample."""
    *_, frames, height, width = latent_shape
    return frames * math.ceil(height / 2) * math.ceil(width / 2)


@dataclass(frozen=True)
class Need:
    """Stands in for the shell's `memory_required`, so it holds the shell only weakly."""

    ways: tuple[tuple[Footprint, int], ...]
    """How the blocks may turn out to run, each with its largest chunk. Empty for stock code."""
    row: int
    sources: int
    """The bytes of one streamed block's sources."""
    results: int
    work: int
    stock: "weakref.ref[BaseModel] | None"
    """For a model with tensors of its own, which only stock's estimate knows of."""

    @staticmethod
    def of(model: ShellPatcher) -> "Need":
        shell, runtime = model.model, model.own_runtime()
        forms = {layer: layer.form(model.recipe) for layer in shell.linears}
        sizes: Counter[str] = Counter()
        for layer in forms:
            sizes[group_of(layer.name)] += layer.file_size * ("blocks." in layer.name)
        [(largest, source_bytes)] = sizes.most_common(1)
        block = {layer: form for layer, form in forms.items() if group_of(layer.name) == largest}
        deltas = (delta for layer in block for delta in runtime.trip(layer.key, runtime.dtype).deltas)
        source_bytes += sum(tensor.nbytes for delta in deltas for tensor in delta.tensors)
        results = sum(
            layer.weight.numel() * (1 if form.multiplies_codes else runtime.dtype.itemsize + (form is Form.FP8_STORED))
            for layer, form in block.items()
        )
        work = max(
            layer.weight.numel()
            * ((PLAIN_WORK if form is Form.PLAIN else ROUNDING_WORK) + DECODING_WORK * (layer.in_file is Form.PACKED))
            for layer, form in forms.items()
        )
        ways = []
        for compiled in {False, model.recipe.compilation is not None} if _is_on_graphs(model) else ():
            for footprint in {block.footprint(runtime, compiled) for block in shell.blocks}:
                ways.append((footprint, chunk_tokens(runtime.device, compiled)))
        plain = type(shell.diffusion_model) is WanModel and not shell.memory_usage_factor_conds
        row = shell.diffusion_model.dim * runtime.dtype.itemsize
        return Need(tuple(ways), row, source_bytes, results, work, None if plain else weakref.ref(shell))

    @property
    def streaming(self) -> int:
        """The running block's weights, and the next one's sources."""
        return self.results + self.sources

    def __call__(self, input_shape: Sequence[int], cond_shapes: Any = None) -> int:
        batch, tokens = input_shape[0], tokens_of(input_shape)
        x = batch * tokens * self.row
        if shell := self.stock and self.stock():
            running = int(type(shell).memory_required(shell, input_shape, cond_shapes or {}))
        elif self.ways:  # they take one sample at a time, and then stack the results
            one = max(way.reserve(tokens, way.usual(tokens, chunk)) for way, chunk in self.ways)
            running = x + max(2 * x, x - x // batch + one)
        else:
            running = int(GAPS * STOCK_COPIES * x) + self.sources
        return max(running, x + self.sources + self.work) + self.streaming + MARGIN + TOKEN_BYTES * tokens

    def least(self, input_shape: Sequence[int]) -> int:
        """No split helps below this: the tokens, Q, K and V of one sample."""
        return 4 * tokens_of(input_shape) * self.row


def _is_on_graphs(model: ShellPatcher) -> bool:
    """Before the patches are applied, so any on a block is taken to call for stock code."""
    options = model.model_options.get("transformer_options", {})
    in_attention = any(options.get("patches", {}).get(name) for name in INNER_PATCHES) or foreign_override(options)
    if in_attention or model.injections or any("blocks." in key for key in model.object_patches):
        return False
    return model.recipe.replaces_blocks and all(type(block) is Block for block in model.model.blocks)
