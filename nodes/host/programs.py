"""Gives the shell's stem and blocks the code that the recipe asks for, compiling it if need be."""

import logging
from collections import Counter
from dataclasses import replace

import comfy.model_management
import torch
from comfy.ldm.modules import attention
from torch import Tensor

from ...wansprint.attention.exact import attend, working_kernels
from ...wansprint.compile.children import Progress
from ...wansprint.compile.ladder import Rung, choose_rung
from ...wansprint.errors import WanSprintError
from ...wansprint.model.block import Attention
from ...wansprint.model.signature import Signature
from . import status
from .blocks import Block, Stem, why_stock
from .notes import Role
from .runtime import Runtime

# What the compiling processes take from the card, together.
COMPILE_VRAM = 6 << 30
# Kernels that a user asked for with one of ComfyUI's flags. They may well beat SDPA on that card.
CHOSEN_AT_START = ("attention_sage", "attention_flash")


def install_programs(net: torch.nn.Module, runtime: Runtime) -> None:
    all_blocks = list(net.get_submodule("blocks").children())
    blocks = [block for block in all_blocks if isinstance(block, Block)]
    stems = [module for module in net.children() if isinstance(module, Stem)]
    for block in blocks:
        block.program = None
    for stem in stems:
        stem.graph = None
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
    head_size = blocks[0].dim // blocks[0].num_heads
    rung = _choose_rung(runtime, signatures, working_kernels(runtime.device, runtime.dtype, head_size))

    programs = {}
    for config, pair in halves.items():
        program = rung.block_program(config, pair, runtime.device, runtime.dtype, head_size)
        self_attention, kernel_name = _self_attention(program.kernels)
        runtime.notes.say(Role.COMPILE, f"Self-attention: {kernel_name}.")
        programs[config] = replace(program, self_attention=self_attention)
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

        try:
            rung = choose_rung(signatures, compilation, runtime.device, kernels, on_progress)
        except WanSprintError as error:
            status.say(node, str(error), logging.ERROR)
            raise WanSprintError(f"WanSprint Compile (node {node}): {error}") from None
    status.say(node, rung.text, logging.WARNING if compilation and not rung.compiled else logging.INFO)
    return rung


def _self_attention(kernels: tuple[str, ...]) -> tuple[Attention, str]:
    name = attention.optimized_attention.__name__
    if name in CHOSEN_AT_START:
        return _comfy_attention, f"{name}, which ComfyUI was started with"
    return attend, f"exact, on SDPA's {kernels[0] if kernels else 'default'} kernel"


def _comfy_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return attention.optimized_attention(q[None], k[None], v[None], heads=heads)[0]
