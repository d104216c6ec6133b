"""`wansprint compile` fills the cache with a model's compiled packages, and builds and times every kernel."""

from argparse import Namespace
from dataclasses import replace

import torch

from ..engine.builder import Engine, build
from ..engine.random_block import converted, random_weights
from ..engine.recipe import QUALITIES, settings_for
from ..engine.reporter import Reporter, Topic
from ..engine.specs import patch_embed_spec
from ..engine.warm_up import rehearse, rehearse_conversions
from ..kernels.convolution_choice import EVERY_KIND_OF_WIDTHS, choose_convolutions
from ..util.cache import cache_folder, why_unwritable
from ..util.codes import Code
from ..util.devices import device_named
from ..util.errors import WanSprintError
from ..weights.model_file import read_wan_configs
from .console import CommandResult, Console
from .flags import dtype_of, settings_of


def run(args: Namespace, console: Console) -> CommandResult:
    device = device_named(args.device)
    dtype = dtype_of(args, device)
    configs = read_wan_configs(args.model)
    reporter = Reporter(console.progress)
    cause = why_unwritable()
    if cause:
        raise WanSprintError(f"The cache, {cache_folder()}, is {cause}. Set WANSPRINT_CACHE to another folder.")
    if device.type == "cpu" and not args.device:
        text = "There is no card here, so this is compiled for the CPU, and no card will use it."
        reporter.warn(Topic.COMPILE, Code.COMPILED_FOR_CPU, text)
    packages = []
    for config in dict.fromkeys(configs):
        recipe = settings_of(args).recipe(config, device, dtype, reporter)
        patch_embed = patch_embed_spec(config.width, config.channels)
        engine = build(recipe, config, device, dtype, reporter=reporter, more_graphs=[patch_embed])
        compiled = engine.compiled
        if not compiled.is_kept:  # in a sampler a fallback is better than no video, but here it is a failure
            raise WanSprintError("\n".join(["The cache was not filled.", *(text for _, text in compiled.warnings)]))
        packages += [path.name for path in compiled.packages]
        if device.type == "cuda":
            _warm_up(engine)
    dtype_name = str(dtype).removeprefix("torch.")
    reporter.say(Topic.COMPILE, f"{len(packages)} packages for {dtype_name} on {device} are in {cache_folder()}.")
    data = {
        "folder": str(cache_folder()),
        "packages": packages,
        "compile": compiled.backend,
        "quantize": recipe.quantization.format.name if recipe.quantization else None,
        "device": str(device),
        "dtype": dtype_name,
        "lines": reporter.lines,
        "warnings": reporter.warnings,
    }
    return CommandResult(data, str(reporter))


@torch.inference_mode()
def _warm_up(engine: Engine) -> None:
    """Fills Triton's cache and our timings for all that a job runs beside the packages."""
    with engine.reporter.trying(Topic.COMPILE, "remaining") as check:
        rehearse_conversions(engine)
        weights = random_weights(engine.config, engine.dtype)
        for kind, block in {engine.kind(block): block for block in range(engine.config.blocks)}.items():
            for quality in QUALITIES:
                check()
                recipe = replace(engine.recipe, attention=settings_for(quality).attention_plan(by_quality=True))
                rehearse(replace(engine, recipe=recipe), kind, converted(weights, engine, block))
        choose_convolutions(EVERY_KIND_OF_WIDTHS, engine.device, torch.bfloat16, check)
