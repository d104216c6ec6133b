"""Puts our blocks into a meta model, builds its engine, and says what stays on stock code."""

import logging
from collections import Counter
from contextlib import suppress
from types import MethodType

import torch
from comfy.ldm.wan import model as wan

from ....wansprint.engine.builder import build
from ....wansprint.engine.reporter import Topic
from ....wansprint.util.codes import Code
from ..compat.changes import BlockPart, Options, code_reader, hooks_of
from ..compat.kernels import ignores_given, known_kernel, swap_in
from ..ui import status
from . import slowdowns
from .blocks import AudioBlock, Block, VaceBlock
from .comfy_host import ComfyHost
from .patch_embed import PatchEmbed
from .runtime import MetaModel, Runtime

REPLACEMENTS: dict[type, type[Block]] = {
    wan.WanAttentionBlock: Block,
    wan.VaceWanAttentionBlock: VaceBlock,
    wan.WanAttentionBlockAudio: AudioBlock,
}
with suppress(ImportError):  # since ComfyUI 0.33
    from .animate2 import Animate2Block

    REPLACEMENTS[Animate2Block.stock] = Animate2Block

CROSS_ATTENTIONS = (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention)
# What every Wan has beside its blocks. It is too small to be worth a graph, or a word.
USUAL_PARTS = {
    "blocks",
    "vace_blocks",
    "patch_embedding",
    "text_embedding",
    "time_embedding",
    "time_projection",
    "head",
}


def why_no_graph(block: torch.nn.Module) -> str | None:
    """For a stock block."""
    if type(block) not in REPLACEMENTS:
        return type(block).__name__
    if type(block.cross_attn) not in CROSS_ATTENTIONS:
        return type(block.cross_attn).__name__
    return None if block.qk_norm and block.cross_attn_norm else "a block without norms"


def why_no_graph_in(meta_model: MetaModel) -> str | None:
    """None if any of its blocks is ours."""
    return None if our_blocks(meta_model) else why_no_graph(meta_model.blocks[0])


def our_blocks(meta_model: MetaModel) -> list[Block]:
    return [block for block in meta_model.blocks if isinstance(block, Block)]


def patch_embeds(meta_model: MetaModel) -> list[PatchEmbed]:
    return [module for module in meta_model.diffusion_model.children() if isinstance(module, PatchEmbed)]


def small_dtype(meta_model: MetaModel) -> torch.dtype:
    return meta_model.lazy_weights["blocks.0.modulation"].dtype


def needs_lse(meta_model: MetaModel) -> bool:
    return any(block.needs_lse for block in our_blocks(meta_model))


def attach_block(block: torch.nn.Module, runtime: Runtime, index: int) -> None:
    """Turns a stock block into ours, if there is one for its class."""
    if why_no_graph(block) is None:
        block.__class__ = REPLACEMENTS[type(block)]
        assert isinstance(block, Block)
        block.attach(runtime, index)


def build_engine(meta_model: MetaModel, options: Options) -> None:
    """`options` are the MODEL's. A patch that is added only while sampling gets stock code."""
    runtime, recipe, blocks = meta_model.runtime, meta_model.runtime.recipe, our_blocks(meta_model)
    # Another kernel cannot do Animate 2's attention in one call, so without ours it is an override like any other.
    runtime.swap = None if needs_lse(meta_model) and not recipe.attention else swap_in(options)
    runtime.known_kernel, runtime.verdicts, runtime.said = known_kernel(), {}, set()
    embeds = patch_embeds(meta_model)
    for module in (*embeds, *meta_model.linears):
        module.graph = None
    read = code_reader(runtime.known_kernel)
    parts = {block: {c.part for c in block.changes(options, read)} for block in blocks if block.is_on_graphs(recipe)}
    runtime.on_stock = {block.index for block, found in parts.items() if BlockPart.BLOCK in found}
    for block in blocks:
        is_split = bool(parts.get(block, set()) - {BlockPart.BLOCK})
        block.kind = block.kind_for(recipe, is_split) if block in parts else None
    if recipe.replaces_blocks:
        _say_own_parts(meta_model)
    engine = runtime.engine = build(
        recipe,
        meta_model.config,
        runtime.device,
        runtime.dtype,
        reporter=runtime.reporter,
        host=ComfyHost(runtime.toggle, runtime.swap, runtime.reporter),
        stats=runtime.stats,
        kinds=[block.kind for block in blocks if block.kind is not None],
        small_dtype=small_dtype(meta_model),
        more_graphs=[embed.compiled_for for embed in embeds],
        needs_lse=needs_lse(meta_model),
    )
    if not engine.runners:
        return
    if recipe.compilation is None:
        runtime.reporter.say(Topic.COMPILE, "WanSprint Compile makes it faster.")
    if runtime.toggle:
        text = "In WanSprint's blocks the toggle covers self-attention. Their cross-attention is on SDPA."
        status.say(runtime.toggle.node, text)
    for embed in embeds:
        embed.graph = engine.compiled.graphs[embed.compiled_for]
    for block in parts if engine.compiled.backend else ():
        assert block.kind is not None
        compiled_for = block.linears["self_attn.o"].weight_format(recipe)
        for name, layer in block.linears.items():
            if not name.startswith("ffn") and layer.weight_format(recipe) is compiled_for:
                layer.graph = engine.runners[block.kind].graphs.get("matmul")


def say_other_nodes(meta_model: MetaModel, options: Options) -> None:
    """Once every patch is in place, and before the first step."""
    runtime = meta_model.runtime
    read = code_reader(runtime.known_kernel)
    changes = {block: list(block.changes(options, read)) for block in our_blocks(meta_model) if block.kind}
    if patches := [patch for block in changes for patch in _around(block)[:1]]:
        slowdowns.say_whole_blocks(runtime, patches)
    for reason in filter(None, (block.why_stock(found) for block, found in changes.items())):
        slowdowns.say_stock(runtime, reason)
    split = [found for block, found in changes.items() if not block.why_stock(found)]
    counts = Counter(what for found in split for what in {change.what for change in found})
    for found in split:
        slowdowns.say_split(runtime, found, counts)
    if runtime.recipe.attention and (override := runtime.foreign_override(options)) and ignores_given(override):
        slowdowns.say_attention_not_used(runtime, override)


def _around(block: Block) -> list[object]:
    """Patches that decide whether our block is called at all."""
    methods = [(getattr(block, name), getattr(type(block), name)) for name in block.methods.get("", ["forward"])]
    return [*(now for now, own in methods if now != MethodType(own, block)), *hooks_of(block)]


def _say_own_parts(meta_model: MetaModel) -> None:
    say = meta_model.runtime.reporter.say
    others = Counter(why_no_graph(block) for block in meta_model.blocks if not isinstance(block, Block))
    for reason, count in others.items():
        text = f"{count} blocks run on stock code, uncompiled: WanSprint has no graph for {reason}."
        say(Topic.COMPILE, text, Code.STOCK_BLOCKS)
    parts = [name for name, part in meta_model.diffusion_model.named_children() if any(True for _ in part.parameters())]
    if own := [name for name in parts if name not in USUAL_PARTS]:
        say(Topic.COMPILE, f"This model's own parts run on stock code, unquantized: {', '.join(own)}.", logging.INFO)
