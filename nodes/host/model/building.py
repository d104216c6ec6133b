"""Builds a meta model's engine for the MODEL that is being loaded, and says what stays on stock code."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import MethodType

import torch

from ....wansprint.attention.guard import GuardStats
from ....wansprint.engine.builder import COMPILE_VRAM, Engine
from ....wansprint.engine.recipe import BlockKind, Recipe, block_prefix
from ....wansprint.engine.reporter import Topic
from ....wansprint.engine.warm_up import rehearse
from ....wansprint.util.codes import Code
from ....wansprint.util.errors import WanSprintError
from ....wansprint.util.libraries import features
from ..compat.changes import BlockPart, Options, code_reader, hooks_of
from ..compat.kernels import find_kernel_swap, ignores_overridden
from ..compat.xformers import Toggle
from ..ui import status
from ..ui.node_reporter import NodeReporter
from . import slowdowns
from .blocks import Block
from .comfy_host import ComfyHost
from .wan_model import WanMetaModel, why_no_graph

# It leaves the compilers their memory.
REHEARSAL_VRAM = COMPILE_VRAM + (3 << 30)
# Every Wan has these. Beside the blocks they are too small to be worth a graph, or a word.
USUAL_PARTS = {
    "blocks",
    "vace_blocks",
    "patch_embedding",
    "text_embedding",
    "time_embedding",
    "time_projection",
    "head",
}


def build_engine(
    meta: WanMetaModel, recipe: Recipe, reporter: NodeReporter, toggle: Toggle | None, options: Options
) -> None:
    """`options` are the MODEL's. A patch that is added only while sampling gets stock code."""
    # Another kernel cannot do Animate 2's attention in one call, so without ours it is an override like any other.
    swap = None if meta.needs_lse and not recipe.attention else find_kernel_swap(options)
    host = ComfyHost(toggle, swap, reporter)
    store = meta.branch.store
    engine = Engine(recipe, meta.config, store.device, store.plan.dtype, reporter, host, GuardStats())
    meta.branch.use_engine(engine)
    for embed in meta.patch_embeds:
        embed.graph = None
    for layer in meta.linears.values():
        layer.graph = None
    read = code_reader(host.known_kernel)
    kinds = {}
    for block in meta.our_blocks:
        block.kind = None
        block.ran_on_stock = False
        if block.is_on_graphs(recipe):
            parts = {change.part for change in block.changes(options, read)}
            kinds[block] = block.kind = recipe.block_kind(meta.config, block.index, bool(parts - {BlockPart.BLOCK}))
            block.ran_on_stock = BlockPart.BLOCK in parts
    if recipe.replaces_blocks:
        _say_own_parts(meta, reporter)
    embeds = [embed.compiled_for for embed in meta.patch_embeds]
    engine.build(kinds.values(), meta.small_dtype, embeds, meta.needs_lse, partial(_rehearse, meta, kinds))
    if not engine.runners:
        return
    if recipe.compilation is None:
        reporter.say(Topic.COMPILE, "WanSprint Compile makes it faster.")
    if toggle:
        text = "In WanSprint's blocks the toggle covers self-attention. Their cross-attention is on SDPA."
        status.say(toggle.node, text)
    for embed in meta.patch_embeds:
        embed.graph = engine.compiled.graphs[embed.compiled_for]
    if engine.compiled.backend:
        for block, kind in kinds.items():
            compiled_for = store.plan.formats[block.linears["self_attn.o"].key]
            for name, layer in block.linears.items():
                if not name.startswith("ffn") and store.plan.formats[layer.key] == compiled_for:
                    layer.graph = engine.runners[kind].graphs.get("matmul")


def say_other_nodes(meta: WanMetaModel, options: Options) -> None:
    """Says where other nodes cost speed. It is called once every patch is in place, before the first step."""
    branch = meta.branch
    read = code_reader(branch.host.known_kernel)
    changes = {block: list(block.changes(options, read)) for block in meta.our_blocks if block.kind}
    patches = [patch for block in changes for patch in _around(block)[:1]]
    if patches:
        slowdowns.say_whole_blocks(branch, patches)
    for reason in filter(None, (block.why_stock(found) for block, found in changes.items())):
        slowdowns.say_stock(branch, reason)
    split = [found for block, found in changes.items() if not block.why_stock(found)]
    counts = Counter(what for found in split for what in {change.what for change in found})
    for found in split:
        slowdowns.say_split(branch, found, counts)
    override = branch.host.foreign_override(options)
    if branch.engine.recipe.attention and override and ignores_overridden(override):
        slowdowns.say_attention_not_used(branch, override)


def _rehearse(meta: WanMetaModel, kinds: Mapping[Block, BlockKind]) -> None:
    """Uses the wait for a compile to build the first step's kernels, on a copy of a block's weights."""
    engine = meta.branch.engine
    store = meta.branch.store
    block, kind = next(iter(kinds.items()))
    if store.device.type != "cuda" or engine.host.free_memory(store.device) < REHEARSAL_VRAM:
        return
    with features.using("Building kernels during the compile"), suppress(torch.OutOfMemoryError, WanSprintError):
        store.find_centres()
        weights = store.copy_of_block(block_prefix(engine.config, block.index), engine.config.block_shapes)
        rehearse(engine, BlockKind(kind.quantized), weights, meta.needs_lse)


def _around(block: Block) -> list[object]:
    """Finds the patches that decide whether our block is called at all."""
    methods = [(getattr(block, name), getattr(type(block), name)) for name in block.methods.get("", ["forward"])]
    return [*(now for now, own in methods if now != MethodType(own, block)), *hooks_of(block)]


def _say_own_parts(meta: WanMetaModel, reporter: NodeReporter) -> None:
    others = Counter(why_no_graph(block) for block in meta.blocks if not isinstance(block, Block))
    for reason, count in others.items():
        text = f"{count} blocks run on stock code, uncompiled: WanSprint has no graph for {reason}."
        reporter.say(Topic.COMPILE, text, Code.STOCK_BLOCKS)
    parts = [name for name, part in meta.net.named_children() if any(True for _ in part.parameters())]
    own = [name for name in parts if name not in USUAL_PARTS]
    if own:
        text = f"This model's own parts run on stock code, unquantized: {', '.join(own)}."
        reporter.say(Topic.COMPILE, text, logging.INFO)
