"""`wansprint bake`"""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..devices import device_named
from ..errors import WanSprintError
from ..load.model_file import StoredModel, read_models
from ..lora.request import Fusion, as_loras, fusion_for
from ..lora.slips import EXPERTS, expert_of
from ..model.outline import count_blocks
from ..quantize.fp8 import FP8, FP8_DTYPES
from ..quantize.plan import Form, Quantization, form_of, parse_blocks
from ..quantize.product import SCALED_MM
from ..recipe import Recipe
from ..save.checkpoint import Checkpoint
from ..save.new_file import check_new, check_writable, new_file
from ..save.record import describe_errors, metadata_of
from ..settings import Account
from ..units import size_text
from .console import Console, Result
from .flags import told

SUFFIX = ".safetensors"


def run(args: Namespace, console: Console) -> Result:
    device, account = device_named(args.device), Account()
    output = args.output or Path(Path(args.model).name.removesuffix(SUFFIX) + f"_wansprint{SUFFIX}")
    if output.suffix != SUFFIX:
        raise WanSprintError(f"The output's name has to end in {SUFFIX}, which {output} does not.")
    check_writable(output.parent)
    loras, models = [(lora, lora.read()) for lora in as_loras(args.lora)], read_models(args.model)
    experts = EXPERTS if len(models) > 1 else [expert_of(models[0].name)]
    paths = [output.with_stem(f"{output.stem}_{expert}_noise") if len(models) > 1 else output for expert in experts]
    checkpoints = []
    for model, expert, path in zip(models, experts, paths, strict=True):
        check_new(path)
        fusion = fusion_for(loras, {name: trip.shape for name, trip in model.trips.items()}, expert)
        account.lines += fusion.lines
        account.warnings += fusion.warnings
        checkpoints.append(_checkpoint(model, fusion, args))

    files = []
    for checkpoint, path in zip(checkpoints, paths, strict=True):
        with new_file(path.parent, [path.name], checkpoint.size) as target:
            errors = checkpoint.write(target.file, device, True, partial(console.progress, f"Saving {path.name}"))
        account.lines += [
            f"Saved {target.path}, {size_text(checkpoint.size)}.",
            *([describe_errors(errors)] if errors else []),
        ]
        worst = max(errors.values(), default=None)
        files.append(
            {"path": str(target.path), "bytes": checkpoint.size, "fp8_layers": len(errors), "worst_error": worst}
        )
    return Result({"files": files, "lines": account.lines, "warnings": account.warnings}, "\n".join(told(account)))


def _checkpoint(model: StoredModel, fusion: Fusion, args: Namespace) -> Checkpoint:
    kept, blocks = parse_blocks(args.keep_blocks, model.outline.blocks), model.outline.blocks
    # A VACE block goes with the block that it feeds. They are spread evenly.
    step = max(1, blocks // (count_blocks(model.trips, "vace_blocks") or blocks))
    feeders = frozenset(block // step for block in kept if block % step == 0)
    quantization = Quantization(SCALED_MM.name, kept, feeders) if args.quantize == "fp8" else None
    trips = []
    for name, trip in model.trips.items():
        is_fp8, is_linear = trip.dtype in FP8_DTYPES, name.endswith(".weight") and len(trip.shape) == 2
        form = form_of(name, Form.FP8_STORED if is_fp8 else Form.PLAIN, quantization) if is_linear else Form.PLAIN
        plain = getattr(torch, args.dtype) if args.dtype else torch.float16 if is_fp8 else trip.dtype
        trips.append(replace(trip, dtype=plain if form is Form.PLAIN else FP8, deltas=fusion.deltas.get(name, ())))
    return Checkpoint(trips, metadata_of(Recipe(quantization, loras=fusion.loras), model.settings))
