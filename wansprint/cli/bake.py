"""`wansprint bake`"""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..engine.metadata import Origin, metadata_of
from ..engine.recipe import Recipe, report_fusion
from ..engine.reporter import Reporter, Topic
from ..kernels.matmul import SCALED_MM
from ..kernels.quantize import FP8
from ..lora.match import EXPERTS
from ..lora.request import Fusion, Lora, as_loras, fusion_for
from ..util.devices import device_named
from ..util.errors import WanSprintError, size_text
from ..util.new_file import check_new, check_writable, new_file
from ..weights.checkpoint import Checkpoint, describe_errors
from ..weights.formats import Quantization, WeightFormat, format_of, parse_blocks
from ..weights.model_file import StoredModel, read_models
from .console import CommandResult, Console

SUFFIX = ".safetensors"


def run(args: Namespace, console: Console) -> CommandResult:
    device, reporter = device_named(args.device), Reporter()
    output = args.output or Path(Path(args.model).name.removesuffix(SUFFIX) + f"_wansprint{SUFFIX}")
    if output.suffix != SUFFIX:
        raise WanSprintError(f"The output's name has to end in {SUFFIX}, which {output} does not.")
    check_writable(output.parent)
    loras, models = [(lora, lora.read()) for lora in as_loras(args.lora)], read_models(args.model)
    if len(models) > 1:
        origins = [Origin(model.name, expert) for model, expert in zip(models, EXPERTS, strict=True)]
        paths = [output.with_stem(f"{output.stem}_{expert}_noise") for expert in EXPERTS]
    else:
        origins, paths = [Origin.of(models[0].name, models[0].metadata)], [output]
    checkpoints, fusions = [], []
    for model, origin, path in zip(models, origins, paths, strict=True):
        check_new(path)
        if (count := model.config.missing_blocks) and not args.pruned:
            raise WanSprintError(
                f"{model.name} has {count} that a Wan of its width has, so it is not a whole model. Get a good copy, "
                "or give --pruned if blocks were taken out on purpose."
            )
        shapes = {name: spec.shape for name, spec in model.specs.items()}
        fusion = report_fusion(fusion_for(loras, shapes, origin.expert, origin.baked, origin.file), reporter)
        checkpoints.append(_checkpoint(model, origin, fusion, args))
        fusions.append(fusion)
    if not any(fusion.loras for fusion in fusions):
        _refuse_baking_none([lora for lora, _ in loras], origins[0], reporter.lines)

    written, files = [], []
    with ExitStack() as drafts:  # both experts appear together, so a run that is cut short can be repeated
        for index, (checkpoint, path) in enumerate(zip(checkpoints, paths, strict=True)):
            target = drafts.enter_context(new_file(path.parent, [path.name], sum(c.size for c in checkpoints[index:])))
            progress = partial(console.progress, f"Saving {path.name}")
            written.append((checkpoint, target, checkpoint.write(target.file, device, True, progress)))
    for checkpoint, target, errors in written:
        lines = [f"Saved {target.path}, {size_text(checkpoint.size)}.", *([describe_errors(errors)] if errors else [])]
        reporter.say(Topic.GENERAL, "\n".join(lines))
        worst = max(errors.values(), default=None)
        files.append(
            {"path": str(target.path), "bytes": checkpoint.size, "fp8_layers": len(errors), "worst_error": worst}
        )
    return CommandResult({"files": files, "lines": reporter.lines, "warnings": reporter.warnings}, str(reporter))


def _refuse_baking_none(loras: Sequence[Lora], origin: Origin, causes: Sequence[str]) -> None:
    """Unless the strengths are plainly 0. `:0,1` leaves a high-noise file as it is, and may be meant as 0.1."""
    for lora in loras:
        if isinstance(lora.strength, tuple) and any(lora.strength) and not lora.strength_for(origin.expert):
            high, low = lora.strength
            cause = f"{lora.source} has {high:g} for high noise and {low:g} for low noise. Write a fraction like :0.8."
            causes = [*causes, cause]
    if causes:
        raise WanSprintError(f"No LoRA would be baked into {origin.file}. {' '.join(causes)}")


def _checkpoint(model: StoredModel, origin: Origin, fusion: Fusion, args: Namespace) -> Checkpoint:
    kept = parse_blocks(args.keep_blocks, model.config.blocks)
    quantization = Quantization.of(SCALED_MM, kept, model.config) if args.quantize == "fp8" else None
    specs = []
    for name, spec in model.specs.items():
        is_8_bits, is_linear = spec.dtype.itemsize == 1, name.endswith(".weight") and len(spec.shape) == 2
        # The new file has one scale a layer, so rows with scales of their own would be rounded again.
        in_file = WeightFormat.FP8_STORED if is_8_bits and not spec.decode else WeightFormat.PLAIN
        weight_format = format_of(name, in_file, quantization) if is_linear else WeightFormat.PLAIN
        plain = getattr(torch, args.dtype) if args.dtype else torch.float16 if is_8_bits else spec.dtype
        specs.append(
            replace(
                spec, dtype=plain if weight_format is WeightFormat.PLAIN else FP8, deltas=fusion.deltas.get(name, ())
            )
        )
    return Checkpoint(specs, metadata_of(Recipe(quantization, loras=fusion.loras), origin, model.settings))
