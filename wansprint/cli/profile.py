"""`wansprint profile`"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..attention.exact import on_kernels
from ..attention.guard import Tally
from ..compile.cache import key_of
from ..devices import device_named
from ..graph.green import sm_count
from ..graph.profile.charts import check_charts, save_charts
from ..graph.profile.grid import Grid, parse_sms, parse_tokens
from ..graph.profile.profiler import Profiler, Subject, Whole
from ..graph.profile.results import FILE
from ..graph.profile.summary import fault_texts, headline_texts, plain_table
from ..graph.profile.wan import SIZES, block_inputs, block_programs, eager_program
from ..load.model_file import read_outlines
from ..load.trip import Trip
from ..model.block import BlockProgram
from ..programs import Programs
from ..settings import Account
from .console import Console, Result
from .flags import dtype_of, settings_of, told


def run(args: Namespace, console: Console) -> Result:
    device, account, outline = device_named(args.device), Account(), read_outlines(args.model)[0]
    tokens = parse_tokens(args.tokens, outline.pixels_a_token)
    grid = Grid(tokens, parse_sms(args.sms, sm_count(device)), args.warmup, args.runs, args.seconds)
    check_charts()
    dtype = dtype_of(args, device)
    programs = Programs(outline, settings_of(args).recipe(outline, device, dtype, account), device, dtype)
    programs.build(Tally(), account, console.progress)
    with torch.no_grad():
        profiler = Profiler(_subject(programs), grid, args.output, partial(console.progress, "Timing"))
        found = profiler.run()
    console.progress("Timing", 1)
    files = [profiler.folder / FILE, *save_charts(found, profiler.folder)]
    account.lines += [plain_table(found), *headline_texts(found), *found["notes"], f"Results: {profiler.folder}"]
    account.warnings += fault_texts(found)
    data = {"files": list(map(str, files)), "profile": found, "warnings": account.warnings}
    return Result(data, "\n".join(told(account)))


def _subject(programs: Programs) -> Subject:
    """A quantized block, if the model has any."""
    outline, device, dtype = programs.outline, programs.device, programs.dtype
    index = max(range(outline.blocks), key=programs.kind)
    kind, generator = programs.kind(index), torch.Generator().manual_seed(0)
    sources = {}
    for name, shape in outline.block_shapes.items():
        values = torch.randn(shape, generator=generator) / shape[-1] ** 0.5 + ("norm" in name and "weight" in name)
        sources[f"blocks.{index}.{name}"] = Trip(name=f"blocks.{index}.{name}", source=values, dtype=values.dtype)
    weights, program = programs.weights(kind, programs.bundle(index, sources)), programs.programs[kind]
    graphs = outline.signatures(programs.configs[kind], dtype)

    def prepare(block: BlockProgram, tokens: int) -> Callable[[], Tensor]:
        inputs = block_inputs(tokens, outline.width, outline.heads, outline.image_layers, device, dtype)
        return partial(block, weights, *inputs)

    wholes = [Whole("the real block", partial(prepare, program), outline.blocks)]
    notes = [f"A step is {outline.blocks} such blocks, and twice that with cfg above 1. The weights are random."]
    if programs.backend:
        eager = replace(eager_program(graphs, device), kernels=program.kernels, self_attention=program.self_attention)
        wholes.append(Whole("the uncompiled block", partial(prepare, eager)))
        notes.append("The nodes are those of the uncompiled block. Compiling fuses most memory-bound ones.")
    facts = [f"Wan block, {outline.width} wide", (programs.format or str(dtype).removeprefix("torch.")).upper()]
    facts += ["compiled" if programs.backend else "uncompiled", *filter(None, [programs.attention])]
    about = {"title": "; ".join(facts), "block": index, "blocks": outline.blocks, "recipe": key_of(programs.recipe)}
    nodes = block_programs(graphs, weights, on_kernels(program.kernels, program.self_attention), SIZES, {})
    return Subject(nodes, wholes, about, notes, program.kernels)
