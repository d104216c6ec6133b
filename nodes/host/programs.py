"""Gives the shell's stem and blocks the code that the recipe asks for, compiling it if need be."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import comfy.model_management

from ...wansprint.attention.choice import fastest_kernels, working_kernels
from ...wansprint.attention.exact import Attention, on_kernels
from ...wansprint.attention.probe import Site
from ...wansprint.compile.children import MAX_CHILDREN, VRAM_PER_CHILD, Progress
from ...wansprint.compile.ladder import Rung, choose_rung
from ...wansprint.model.graphs import BlockConfig
from ...wansprint.model.signature import BlockSignatures, Signature
from . import status
from .attention import program_attention
from .blocks import Block, Options, Stem, is_intercepted, why_no_graph
from .notes import Role
from .runtime import Runtime, Shell
from .scheduling import schedule_open, schedule_whole

# What the compiling processes take from the card, together.
COMPILE_VRAM = MAX_CHILDREN * VRAM_PER_CHILD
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


def install_programs(shell: Shell, options: Options) -> None:
    """`options` are the MODEL's. A patch that is added only while sampling finds no program, and gets stock code."""
    runtime, net = shell.runtime, shell.diffusion_model
    blocks = [block for block in shell.blocks if isinstance(block, Block)]
    stems = [module for module in net.children() if isinstance(module, Stem)]
    for block in blocks:
        block.program = block.open_program = None
    for module in (*stems, *shell.linears):
        module.graph = None
    runtime.attention = {}
    if not runtime.recipe.replaces_blocks:
        return
    for text, level in _on_stock_code(shell, options):
        runtime.notes.say(Role.COMPILE, text, level)
    if not blocks:
        return

    # Blocks differ only in their class, in whether they are quantized, and in whether a patch needs them open.
    kinds: dict[tuple[type, BlockConfig, bool], list[Block]] = defaultdict(list)
    for block in blocks:
        kinds[type(block), block.config(runtime.recipe), block.why_open(options) is not None].append(block)
    graphs = {kind: found[0].signatures() for kind, found in kinds.items()}
    signatures = [stem.signature() for stem in stems]
    for (_, config, is_open), of in graphs.items():
        signatures += (
            [of.before, of.middle, of.feed, *[of.product] * bool(config.kernel)] if is_open else [of.before, of.after]
        )
    site = Site(runtime.device, runtime.dtype, blocks[0].dim // blocks[0].num_heads)
    sites = {config: site._replace(dtype=config.attention_dtype(site.dtype)) for _, config, _ in kinds}
    # Before the compile, since a mode that cannot run should not fail only after a minute.
    attentions = {config: program_attention(runtime, sites[config]) for config in sites}
    rung = _choose_rung(runtime, signatures, working_kernels(site))

    for stem in stems:
        stem.graph = rung.graphs[stem.signature()]
    for kind, found in kinds.items():
        _, config, is_open = kind
        for block in found:
            block.compiled = rung.compiled
        install = _install_open if is_open else _install_whole
        install(found, rung, graphs[kind], sites[config], attentions[config])


def _install_whole(blocks: list[Block], rung: Rung, graphs: BlockSignatures, site: Site, attention: Attention) -> None:
    program = replace(rung.block_program(graphs, site), self_attention=attention)
    program = schedule_whole(blocks[0].runtime, rung, graphs, program)
    for block in blocks:
        block.program = program


def _install_open(blocks: list[Block], rung: Rung, graphs: BlockSignatures, site: Site, attention: Attention) -> None:
    program = schedule_open(blocks[0].runtime, rung, graphs, rung.open_program(graphs, site.device))
    attention = on_kernels(fastest_kernels(site), attention)
    product = rung.graphs.get(graphs.product) if rung.compiled else None
    for block in blocks:
        block.open_program, block.self_attention = program, attention
        for name, layer in block.linears.items():
            if name.startswith("cross_attn"):
                layer.graph = product


def _on_stock_code(shell: Shell, options: Options) -> Iterator[tuple[str, int]]:
    """What the graphs leave out, and how loudly to say it."""
    others = Counter(why_no_graph(block) for block in shell.blocks if not isinstance(block, Block))
    for reason, count in others.items():
        yield f"{count} blocks run on stock code, uncompiled: WanSprint has no graph for {reason}.", logging.WARNING
    blocks = [block for block in shell.blocks if isinstance(block, Block)]
    if count := sum(map(is_intercepted, blocks)):
        yield (
            f"Another node has patched {count} whole blocks. What its code does itself is uncompiled.",
            logging.WARNING,
        )
    for reason, count in Counter(block.why_open(options) for block in blocks if not block.why_stock()).items():
        if reason:
            yield f"In {count} blocks, attention runs on stock code for {reason}. The rest runs on ours.", logging.INFO
    parts = [name for name, part in shell.diffusion_model.named_children() if any(True for _ in part.parameters())]
    if own := [name for name in parts if name not in USUAL_PARTS]:
        yield f"This model's own parts run on stock code, unquantized: {', '.join(own)}.", logging.INFO


def _choose_rung(runtime: Runtime, signatures: list[Signature], kernels: tuple[str, ...]) -> Rung:
    node, compilation = runtime.notes.node(Role.COMPILE), runtime.recipe.compilation
    with status.progress(node) as update:

        def on_progress(progress: Progress) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            if progress.fraction == 0 and runtime.device.type == "cuda":
                comfy.model_management.free_memory(COMPILE_VRAM, runtime.device)
                comfy.model_management.soft_empty_cache()
            update(progress.fraction, f"Compiling, {progress.seconds:.0f} s ({progress.text})")

        with runtime.notes.failing_on(Role.COMPILE):
            rung = choose_rung(signatures, compilation, runtime.device, kernels, on_progress)
    status.say(node, rung.text)
    for text in rung.warnings:
        status.say(node, text, logging.WARNING)
    return rung
