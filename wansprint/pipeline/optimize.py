"""`wansprint.optimize`. All that can be refused or compiled comes first, so that an error leaves the pipeline whole."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..attention.choice import AttentionPlan
from ..attention.guard import GuardStats
from ..engine.builder import Engine, build
from ..engine.recipe import Settings, report_fusion, settings_for, step
from ..engine.report import Report
from ..engine.reporter import OnProgress, Reporter, Topic, no_progress
from ..engine.ulysses import Ranks, check_shares
from ..forecast.plan import ForecastStats
from ..kernels.select import BlockWork
from ..lora.request import as_loras, fusion_for
from ..quant.choice import choose_matmul
from ..quant.table import FORMATS, format_for
from ..util.codes import Code
from ..util.errors import WanSprintError, size_text
from ..util.libraries import torchao
from ..util.versions import check_torch
from ..wan.config import WanConfig
from .adapters import attach_loras
from .convert import Expert, quantize_layers
from .forecast import CallSaver
from .loras import FusedLoras, in_memory
from .selection import Selection
from .source import Places, SourceFiles, parameters_of, places_of
from .target import (
    MODELS,
    PipelineTarget,
    check_blocks,
    check_present,
    check_scaled,
    check_transformer,
    check_weights,
)
from .transformer import LORAS, NO_RANKS
from .vae import speed_up_vae


class _Default(str):
    """It reads as `auto`, which it means under the default quality, and can be told from an `auto` that was given."""


BY_QUALITY = _Default("auto")


def optimize(
    pipe: Any,
    loras: object = None,
    quantize: str | bool | None = BY_QUALITY,
    compile: str | bool | None = BY_QUALITY,
    attention: str | bool | None = BY_QUALITY,
    text_encoder: str | bool | None = None,
    *,
    device: str | int | torch.device | None = None,
    parallel: "bool | torch.distributed.ProcessGroup" = False,
    keep_blocks: str | Iterable[int] = "",
    preset: str = "fast",
    options: str | Mapping[str, object] = "",
    tolerance: float = 0.0,
    on_progress: OnProgress = no_progress,
    vae: bool = True,
    source: Places = None,
    quality: str = "balanced",
    forecast: str | float | bool | None = BY_QUALITY,
) -> Report:
    """Speeds up a diffusers Wan pipeline, or a bare WanTransformer3DModel, in place.

    Args:
        loras: A `Lora`, a path, a pair of a path and a strength, or a list of these.
        quantize: `auto`, `fp8`, `int8` or None.
        compile: `auto`, `aoti`, `jit` or None.
        attention: `auto`, `exact`, `8bit`, `sparse` or None.
        text_encoder: `int8`, or None to leave it as it is.
        device: Moves the pipeline there, each block as it is quantized. Blocks that do not fit stay in RAM, and are
            streamed. By default all stays where it is.
        parallel: True to share each video among all of torchrun's ranks, or the process group that shares it.
        keep_blocks: Blocks to leave unquantized, such as `[0, -1]` or `"0, 38-39"`.
        preset: `fast`, or `max` to tune every kernel.
        options: Inductor's tuning options, on top of the preset.
        tolerance: The relative error that a head's attention may have. 0 is the mode's default.
        on_progress: Gets a stage's name, the share of it that is done, and a detail.
        vae: False leaves the pipeline's VAE as it is.
        source: The file, folder or Hub id that the transformers were loaded from, or a list of them. A later change of
            LoRAs reads it, and an fp8_scaled file's scales are read from it. By default it is where `from_pretrained`
            found them.
        quality: `exact`, `balanced` or `fastest`. It sets quantize, compile, attention and forecast, if not given.
        forecast: True to forecast the steps of a long job, or a tolerance to do so with. None computes every step.

    Raises:
        WanSprintError: With the cause. A named choice runs as named or raises; `auto` falls back, with a warning.
    """
    started = time.perf_counter()
    check_torch()
    target = PipelineTarget(pipe)
    reporter = Reporter(on_progress, logged=True)
    stats = GuardStats()
    usual = settings_for(quality)
    settings = Settings.of(
        usual.quantize if quantize is BY_QUALITY else quantize,
        usual.compile if compile is BY_QUALITY else compile,
        usual.attention if attention is BY_QUALITY else attention,
        keep_blocks,
        preset,
        options,
        tolerance,
        usual.forecast if forecast is BY_QUALITY else forecast,
    )
    saver = CallSaver(settings.forecast_plan(), ForecastStats())
    wanted = as_loras(loras)
    with_encoder = _wants_int8(text_encoder, target)
    target.check_whole()
    for name, model in target.transformers.items():
        check_transformer(model, name)
    place = target.device(device)
    move = device is not None and target.offload_hook is None
    files = [(lora, in_memory(lora.read())) for lora in wanted]
    ranks = None
    if parallel:
        ranks = Ranks.join(place) if parallel is True else Ranks(parallel)

    with torch.inference_mode(False), torch.no_grad(), target.weights_present(place):
        if with_encoder:
            check_weights(target.text_encoder, "text_encoder")
            check_present(target.text_encoder, "text_encoder")
        experts = []
        selections = {}
        for name, model in target.transformers.items():
            check_present(model, name)
            shapes = {key: weight.shape for key, weight in parameters_of(model).items()}
            earlier = vars(model).get(LORAS)
            scaled: frozenset[str] = frozenset()
            if earlier and earlier.fusion.loras:
                read_from = earlier.source
                selections[name] = earlier.selection.with_files(files)
            else:
                read_from = SourceFiles(
                    name, parameters_of(model), places_of(source, model.config.get("_name_or_path"))
                )
                selections[name] = Selection(shapes, target.expert(name)).with_files(files)
                scaled = read_from.find_scales() if source else scaled
            if not scaled:
                check_scaled(model, name)
            fusion = report_fusion(fusion_for(files, shapes, target.expert(name)), reporter)
            fusion.check_no_control(shapes)
            experts.append(Expert(name, model, fusion, read_from, scaled, place, move))
        engines = _engines(experts, settings, settings.attention_plan(attention is BY_QUALITY), ranks, stats, reporter)
        stores = {expert.name: expert.store(engines.get(expert.name)) for expert in experts}
        fused = {each.name: FusedLoras(each.files, stores[each.name], selections[each.name]) for each in experts}

        before = target.size
        spare = target.size_still_to_move(place)
        with target.changing():
            for expert in experts:
                for done in expert.change(stores[expert.name], engines.get(expert.name), ranks, spare):
                    on_progress(f"Converting {expert.name}", done, "")
            attach_loras(target, fused, has_our_blocks=bool(engines))
            if engines or settings.forecast is not None:
                for expert in experts:
                    saver.attach(expert.model)
            if with_encoder:
                for done in quantize_layers(target.text_encoder, place, move):
                    on_progress("Converting text_encoder", done, "")
    with_vae = bool(vae) and target.vae is not None and speed_up_vae(target.vae, reporter)
    if move:
        pipe.to(place)
    if place.type == "cuda":
        torch.cuda.empty_cache()

    reporter.on_progress = no_progress  # the blocks go on reporting, and the caller's bar has ended
    first = next(iter(engines.values()), None)
    seconds = time.perf_counter() - started
    if with_encoder:
        reporter.say(Topic.QUANTIZE, "The text encoder has INT8 weights, scaled per row.")
    if ranks:
        reporter.say(Topic.GENERAL, f"Each video is shared among {ranks.size} ranks.")
    sizes = f"Weights: {size_text(target.size)}, from {size_text(before)}."
    reporter.say(Topic.GENERAL, f"{sizes} Set up for {place} in {seconds:.1f} s.")
    return Report(
        device=str(place),
        loras={expert.name: [(str(lora.name), lora.strength) for lora in expert.fusion.loras] for expert in experts},
        **(first.choices() if first else dict.fromkeys(("quantize", "compile", "attention"))),
        text_encoder="int8" if with_encoder else None,
        ranks=ranks.size if ranks else 1,
        bytes_before=before,
        bytes_after=target.size,
        seconds=seconds,
        lines=reporter.lines,
        warnings=reporter.warnings,
        guard=stats,
        vae=with_vae,
        forecast=saver.stats if saver.plan else None,
    )


def _engines(
    experts: list[Expert],
    settings: Settings,
    attention: AttentionPlan | None,
    ranks: Ranks | None,
    stats: GuardStats,
    reporter: Reporter,
) -> dict[str, Engine]:
    """Builds each expert's engine. There are none where fusing is all that is asked, which leaves the stock blocks."""
    if not (settings.quantize or settings.compile or settings.attention or ranks):
        return {}
    configs = {expert.name: (WanConfig.of_config(expert.model.config), expert.model.dtype) for expert in experts}
    for expert in experts:
        config, _ = configs[expert.name]
        check_blocks(expert.model, expert.name, config)
        if any(block.attn1.processor._attention_backend for block in expert.model.blocks):
            text = "WanSprint's attention takes the place of the one from set_attention_backend."
            reporter.warn(Topic.ATTENTION, Code.ATTENTION_BACKEND_REPLACED, text)
        if ranks and type(expert.model) is not MODELS[0]:
            raise WanSprintError("WanSprint cannot {}. {}".format(*NO_RANKS))
        if ranks:
            check_shares(ranks, config.heads, "heads")
    device = experts[0].device
    built = {}
    for config, dtype in dict.fromkeys(configs.values()):
        if dtype == torch.float32 and device.type == "cuda":
            text = "The transformer is in float32, which is slow. Load it with dtype=torch.bfloat16."
            reporter.warn(Topic.GENERAL, Code.FLOAT32, text)
        agreed = _agreed(settings, ranks, config, device, dtype, reporter) if ranks else settings
        recipe = replace(agreed.recipe(config, device, dtype, reporter), attention=attention)
        built[config, dtype] = build(recipe, config, device, dtype, reporter=reporter, stats=stats)
    return {name: built[key] for name, key in configs.items()}


def _agreed(
    settings: Settings, ranks: Ranks, config: WanConfig, device: torch.device, dtype: torch.dtype, reporter: Reporter
) -> Settings:
    """Settles `auto` among the ranks. Each has its own timings, and the format sets the dtype that they exchange."""
    if settings.quantize != "auto":
        return settings
    with reporter.trying(Topic.QUANTIZE, "matmul") as check:
        kernel = choose_matmul("auto", device, dtype, BlockWork(config.width, config.feed_forward), check).kernel
    names = [format.name for format in FORMATS]
    own = 0 if kernel is None else names.index(format_for(kernel).name)
    most_accurate = int(ranks.gather(torch.full((1, 1), float(own), device=device), ranks.size).min())
    return settings if kernel is None else replace(settings, quantize=names[most_accurate])


def _wants_int8(value: str | bool | None, target: PipelineTarget) -> bool:
    choice = step("text_encoder", value, ("auto", "int8"))
    if choice == "int8" and target.text_encoder is None:
        raise WanSprintError("text_encoder is int8, and there is no text encoder here. Leave it out.")
    wanted = choice is not None and target.text_encoder is not None
    if wanted:
        torchao("quantization")
    return wanted
