"""`wansprint profile` times one block of a model's size, with random weights."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..engine.builder import Engine, build
from ..engine.random_block import converted, random_weights
from ..engine.reporter import Reporter, Topic
from ..engine.runner import NO_CONTEXT, BlockRunner
from ..graph.green import sm_count
from ..graph.profile.charts import check_charts, save_charts
from ..graph.profile.grid import Grid, parse_sms, parse_tokens
from ..graph.profile.profiler import Profiler, Subject, Whole
from ..graph.profile.results import FILE
from ..graph.profile.summary import fault_texts, headline_texts, plain_table
from ..graph.profile.wan import SIZES, block_inputs, block_programs
from ..util.cache import key_of
from ..util.codes import Code
from ..util.devices import device_named
from ..weights.model_file import read_wan_configs
from .console import CommandResult, Console
from .flags import dtype_of, settings_of


def run(args: Namespace, console: Console) -> CommandResult:
    device = device_named(args.device)
    dtype = dtype_of(args, device)
    config = read_wan_configs(args.model)[0]
    tokens = parse_tokens(args.tokens, config.pixels_per_token)
    sms = parse_sms(args.sms, sm_count(device))
    grid = Grid(tuple(tokens), sms, args.warmup, args.runs, args.seconds, tuple(tokens.values()))
    check_charts()
    reporter = Reporter(console.progress)
    engine = build(settings_of(args).recipe(config, device, dtype, reporter), config, device, dtype, reporter=reporter)
    with torch.no_grad():
        profiler = Profiler(_subject(engine), grid, args.output, partial(console.progress, "Timing"))
        found = profiler.run()
    console.progress("Timing", 1)
    files = [profiler.folder / FILE, *save_charts(found, profiler.folder)]
    for line in (plain_table(found), *headline_texts(found), *found["notes"], f"Results: {profiler.folder}"):
        reporter.say(Topic.GENERAL, line)
    for text in fault_texts(found):
        reporter.warn(Topic.GENERAL, Code.PROFILE_LIMITED, text)
    return CommandResult(
        {"files": list(map(str, files)), "profile": found, "warnings": reporter.warnings}, str(reporter)
    )


def _subject(engine: Engine) -> Subject:
    """Describes the block to time, which is a quantized one if the model has any."""
    config = engine.config
    dtype = engine.dtype
    index = max(range(config.blocks), key=engine.kind)
    runner = engine.runners[engine.kind(index)]
    weights = converted(random_weights(config, dtype), engine, index)

    def prepare(block: BlockRunner, tokens: int) -> Callable[[], Tensor]:
        inputs = block_inputs(tokens, config.width, config.heads, config.image_layers, engine.device, dtype)
        return partial(block, weights, *inputs)

    def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        return runner.self_attention(q, k, v, heads, NO_CONTEXT)

    wholes = [Whole("the real block", partial(prepare, runner), config.blocks)]
    notes = [f"A step is {config.blocks} such blocks, and twice that with cfg above 1. The weights are random."]
    if engine.compiled.backend:
        wholes.append(Whole("the uncompiled block", partial(prepare, runner.uncompiled())))
        notes.append("The nodes are those of the uncompiled block. Compiling fuses most memory-bound ones.")
    precision = (
        engine.recipe.quantization.format.name if engine.recipe.quantization else str(dtype).removeprefix("torch.")
    )
    facts = [f"Wan block, {config.width} wide", precision.upper()]
    facts += ["compiled" if engine.compiled.backend else "uncompiled"]
    facts += [engine.attention_backend.name] if engine.attention_backend else []
    about = {"title": "; ".join(facts), "block": index, "blocks": config.blocks, "recipe": key_of(engine.recipe)}
    return Subject(block_programs(runner.specs, weights, attend, SIZES, {}), wholes, about, notes, runner.kernels)
