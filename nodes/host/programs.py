"""Gives the shell's stem and blocks the code that the recipe asks for, compiling it if need be."""

import logging
from collections import Counter
from dataclasses import replace

import comfy.model_management
import torch

from ...wansprint.attention.choice import working_kernels
from ...wansprint.attention.probe import Site
from ...wansprint.compile.children import Progress
from ...wansprint.compile.ladder import Rung, choose_rung
from ...wansprint.model.signature import Signature
from . import status
from .attention import program_attention
from .blocks import Block, Stem, why_stock
from .notes import Role
from .runtime import Runtime

# What the compiling processes take from the card, together.
COMPILE_VRAM = 6 << 30


def install_programs(net: torch.nn.Module, runtime: Runtime) -> None:
    all_blocks = list(net.get_submodule("blocks").children())
    blocks = [block for block in all_blocks if isinstance(block, Block)]
    stems = [module for module in net.children() if isinstance(module, Stem)]
    for block in blocks:
        block.program = None
    for stem in stems:
        stem.graph = None
    runtime.attention = {}
    if not runtime.recipe.replaces_blocks:
        return
    others = Counter(why_stock(block) for block in all_blocks if not isinstance(block, Block))
    for reason, count in others.items():
        text = f"{count} blocks run on stock code, uncompiled: WanSprint has no graph for {reason}."
        runtime.notes.say(Role.COMPILE, text, logging.WARNING)
    if not blocks:
        return

    # Blocks differ only in whether they are quantized.
    kinds = {block.config(): block for block in blocks}
    halves = {config: block.signatures() for config, block in kinds.items()}
    signatures = [*(stem.signature() for stem in stems), *(half for pair in halves.values() for half in pair)]
    site = Site(runtime.device, runtime.dtype, blocks[0].dim // blocks[0].num_heads)
    sites = {config: site._replace(dtype=config.attention_dtype(site.dtype)) for config in kinds}
    # Before the compile, since a mode that cannot run should not fail only after a minute.
    attentions = {config: program_attention(runtime, sites[config]) for config in kinds}
    rung = _choose_rung(runtime, signatures, working_kernels(site))

    programs = {
        config: replace(rung.block_program(config, pair, sites[config]), self_attention=attentions[config])
        for config, pair in halves.items()
    }
    for stem in stems:
        stem.graph = rung.graphs[stem.signature()]
    for block in blocks:
        block.program = programs[block.config()]


def _choose_rung(runtime: Runtime, signatures: list[Signature], kernels: tuple[str, ...]) -> Rung:
    node, compilation = runtime.notes.node(Role.COMPILE), runtime.recipe.compilation
    with status.progress(node) as update:

        def on_progress(progress: Progress) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            if progress.fraction == 0 and runtime.device.type == "cuda":
                comfy.model_management.free_memory(COMPILE_VRAM, runtime.device)
                comfy.model_management.soft_empty_cache()
            stages = ", ".join(f"{graph}: {stage}" for graph, stage in progress.stages)
            update(progress.fraction, f"Compiling, {progress.seconds:.0f} s ({stages})")

        with runtime.notes.failing_on(Role.COMPILE):
            rung = choose_rung(signatures, compilation, runtime.device, kernels, on_progress)
    status.say(node, rung.text, logging.WARNING if compilation and not rung.compiled else logging.INFO)
    return rung
