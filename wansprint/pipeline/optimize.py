"""`wansprint.optimize`. All that can be refused or compiled comes first, so that an error leaves the pipeline whole."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..attention.guard import Tally
from ..errors import WanSprintError
from ..libraries import torchao
from ..lora.request import as_loras, fusion_for
from ..model.outline import Outline
from ..parallel.ranks import Ranks
from ..parallel.ulysses import check_shares
from ..programs import Programs
from ..settings import Account, OnProgress, Settings, no_progress, step
from ..units import size_text
from . import refusals
from .expert import Expert, parameters_of
from .report import Report
from .runtime import Runtime
from .target import Target
from .text_encoder import quantize_layers

log = logging.getLogger(__name__)


def optimize(
    pipe: Any,
    loras: object = None,
    quantize: str | bool | None = "auto",
    compile: str | bool | None = "auto",
    attention: str | bool | None = "auto",
    text_encoder: str | bool | None = None,
    *,
    device: str | int | torch.device | None = None,
    parallel: "bool | torch.distributed.ProcessGroup" = False,
    keep_blocks: str | Iterable[int] = "",
    preset: str = "fast",
    options: str | Mapping[str, object] = "",
    tolerance: float = 0.0,
    on_progress: OnProgress = no_progress,
) -> Report:
    """Speeds up a diffusers Wan pipeline, or a bare WanTransformer3DModel, in place.

    Args:
        loras: A `Lora`, a path, a pair of a path and a strength, or a list of these.
        quantize: `auto`, `fp8`, `int8` or None.
        compile: `auto`, `aoti`, `jit` or None.
        attention: `auto`, `exact`, `8bit`, `sparse` or None.
        text_encoder: `int8`, or None to leave it as it is.
        device: Moves the pipeline there, each block as it is quantized. By default all stays where it is.
        parallel: True to share each video among all of torchrun's ranks, or the process group that shares it.
        keep_blocks: Blocks to leave unquantized, such as `[0, -1]` or `"0, 38-39"`.
        preset: `fast`, or `max` to tune every kernel.
        options: Inductor's tuning options, on top of the preset.
        tolerance: The relative error that a head's attention may have. 0 is the mode's default.
        on_progress: Gets a stage's name, the share of it that is done, and a detail.

    Raises:
        WanSprintError: With the cause. A named choice runs as named or raises; `auto` falls back, with a warning.
    """
    started, target, account = time.perf_counter(), Target(pipe), Account()
    settings = Settings.of(quantize, compile, attention, keep_blocks, preset, options, tolerance)
    wanted, with_encoder = as_loras(loras), _wants_int8(text_encoder, target)
    target.check_whole()
    for name, model in target.transformers.items():
        refusals.check_transformer(model, name)
    place, move, tally = target.device(device), device is not None and target.offload_hook is None, Tally()
    files = [(lora, lora.read()) for lora in wanted]
    ranks = None if not parallel else Ranks.join(place) if parallel is True else Ranks(parallel)

    with torch.inference_mode(False), torch.no_grad(), target.weights_present(place):
        if with_encoder:
            refusals.check_weights(target.text_encoder, "text_encoder")
            refusals.check_present(target.text_encoder, "text_encoder")
        experts = []
        for name, model in target.transformers.items():
            refusals.check_present(model, name)
            shapes = {key: weight.shape for key, weight in parameters_of(model).items()}
            experts.append(Expert(name, model, fusion_for(files, shapes, target.expert(name)), place, move))
            account.lines += experts[-1].fusion.lines
            account.warnings += experts[-1].fusion.warnings
        programs = _programs(experts, settings, ranks, tally, account, on_progress)

        before = target.size
        with target.changing():
            for expert in experts:
                for done in expert.change(programs.get(expert.name), Runtime(tally, ranks)):
                    on_progress(f"Converting {expert.name}", done, "")
            for done in quantize_layers(target.text_encoder, place, move) if with_encoder else ():
                on_progress("Converting text_encoder", done, "")
    if move:
        pipe.to(place)
    if place.type == "cuda":
        torch.cuda.empty_cache()

    first, seconds = next(iter(programs.values()), None), time.perf_counter() - started
    account.lines += ["The text encoder has INT8 weights, scaled per row."] * with_encoder
    account.lines += [f"Each video is shared among {ranks.size} ranks."] if ranks else []
    account.lines.append(
        f"Weights: {size_text(target.size)}, from {size_text(before)}. Set up for {place} in {seconds:.1f} s."
    )
    warnings = list(dict.fromkeys(account.warnings))
    for warning in warnings:
        log.warning("WanSprint: %s", warning)
    return Report(
        device=str(place),
        loras={expert.name: list(expert.fusion.loras) for expert in experts},
        quantize=first.format if first else None,
        compile=first.backend if first else None,
        attention=first.attention if first else None,
        text_encoder="int8" if with_encoder else None,
        ranks=ranks.size if ranks else 1,
        bytes_before=before,
        bytes_after=target.size,
        seconds=seconds,
        lines=account.lines,
        warnings=warnings,
        guard=tally,
    )


def _programs(
    experts: list[Expert],
    settings: Settings,
    ranks: Ranks | None,
    tally: Tally,
    account: Account,
    on_progress: OnProgress,
) -> dict[str, Programs]:
    """By expert. None where fusing is all that is asked, which leaves the stock blocks."""
    if not (settings.quantize or settings.compile or settings.attention or ranks):
        return {}
    sizes = {expert.name: (Outline.of_config(expert.model.config), expert.model.dtype) for expert in experts}
    for expert in experts:
        refusals.check_blocks(expert.model, expert.name, sizes[expert.name][0])
        if any(block.attn1.processor._attention_backend for block in expert.model.blocks):
            account.warnings.append("WanSprint's attention takes the place of the one from set_attention_backend.")
        if ranks:
            check_shares(ranks, sizes[expert.name][0].heads, "heads")
    device, built = experts[0].device, {}
    for outline, dtype in dict.fromkeys(sizes.values()):
        if dtype == torch.float32 and device.type == "cuda":
            account.warnings.append("The transformer is in float32, which is slow. Load it with dtype=torch.bfloat16.")
        built[outline, dtype] = Programs(outline, settings.recipe(outline, device, dtype, account), device, dtype)
        built[outline, dtype].build(tally, account, on_progress)
    return {name: built[size] for name, size in sizes.items()}


def _wants_int8(value: str | bool | None, target: Target) -> bool:
    choice = step("text_encoder", value, ("auto", "int8"))
    if choice == "int8" and target.text_encoder is None:
        raise WanSprintError("text_encoder is int8, and there is no text encoder here. Leave it out.")
    if wanted := choice is not None and target.text_encoder is not None:
        torchao("quantization")
    return wanted
