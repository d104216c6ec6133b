"""`wansprint.optimize`. All that can be refused or compiled comes first, so that an error leaves the pipeline whole."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from ..attention.guard import GuardStats
from ..engine.builder import Engine, build
from ..engine.recipe import Settings, report_fusion, step
from ..engine.reporter import OnProgress, Reporter, Topic, no_progress
from ..engine.ulysses import Ranks, check_shares
from ..kernels.select import BlockWork
from ..lora.request import as_loras, fusion_for
from ..util.codes import Code
from ..util.errors import WanSprintError, size_text
from ..util.libraries import torchao
from ..util.versions import check_torch
from ..wan.config import WanConfig
from ..weights.matmul_choice import choose_matmul
from .adapters import attach_loras
from .convert import Expert, parameters_of, quantize_layers
from .loras import FusedLoras, in_memory
from .selection import Selection
from .source import Places, SourceFiles, places_of
from .target import (
    MODELS,
    PipelineTarget,
    check_blocks,
    check_fusion,
    check_present,
    check_scaled,
    check_transformer,
    check_weights,
)
from .transformer import LORAS, NO_RANKS, TransformerState
from .vae import speed_up_vae


@dataclass(frozen=True)
class Report:
    device: str
    loras: dict[str, list[tuple[str, float]]]
    """Each fused file's name and strength, by transformer."""
    quantize: str | None
    """`fp8` or `int8`."""
    compile: str | None
    """`aoti` or `jit`. None where the blocks run eagerly."""
    attention: str | None
    """The name of the backend."""
    text_encoder: str | None
    ranks: int
    bytes_before: int
    bytes_after: int
    """Of the weights of the transformers and the text encoder."""
    seconds: float
    lines: list[str]
    """What was chosen, and why."""
    warnings: list[str]
    """Fallbacks, and likely mistakes. They are logged too."""
    guard: GuardStats = field(repr=False)
    """It goes on counting, as the pipeline runs."""
    vae: bool = False
    """Whether the VAE is sped up."""

    def as_dict(self) -> dict[str, object]:
        """Fit for JSON."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"guard": self.guard.as_dict()}

    def __str__(self) -> str:
        guard = [self.guard.describe(), *self.guard.advice] if self.guard.heads else []
        return "\n".join([*self.lines, *guard, *(f"Warning: {warning}" for warning in self.warnings)])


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
    vae: bool = True,
    source: Places = None,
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
        vae: False leaves the pipeline's VAE as it is.
        source: The file, folder or Hub id that the transformers were loaded from, or a list of them. A later change of
            LoRAs reads it. By default it is where `from_pretrained` found them.

    Raises:
        WanSprintError: With the cause. A named choice runs as named or raises; `auto` falls back, with a warning.
    """
    started = time.perf_counter()
    check_torch()
    target = PipelineTarget(pipe)
    reporter = Reporter(on_progress, logged=True)
    stats = GuardStats()
    settings = Settings.of(quantize, compile, attention, keep_blocks, preset, options, tolerance)
    wanted, with_encoder = as_loras(loras), _wants_int8(text_encoder, target)
    target.check_whole()
    for name, model in target.transformers.items():
        check_transformer(model, name)
    place = target.device(device)
    move = device is not None and target.offload_hook is None
    files = [(lora, in_memory(lora.read())) for lora in wanted]
    ranks = None if not parallel else Ranks.join(place) if parallel is True else Ranks(parallel)

    with torch.inference_mode(False), torch.no_grad(), target.weights_present(place):
        if with_encoder:
            check_weights(target.text_encoder, "text_encoder")
            check_present(target.text_encoder, "text_encoder")
        experts, fused = [], {}
        for name, model in target.transformers.items():
            check_present(model, name)
            check_scaled(model, name)
            earlier, role = vars(model).get(LORAS), target.expert(name)
            shapes = {key: weight.shape for key, weight in parameters_of(model).items()}
            fusion = report_fusion(fusion_for(files, shapes, role), reporter)
            check_fusion(fusion, shapes)
            if earlier and earlier.fusion.loras:
                read_from, selection = earlier.source, earlier.selection
            else:
                places = places_of(source, model.config.get("_name_or_path"))
                read_from, selection = SourceFiles(name, parameters_of(model), places), Selection(shapes, role)
            fused[name] = FusedLoras(read_from, place, selection.with_files(files))
            experts.append(Expert(name, model, fusion, place, move))
        engines = _engines(experts, settings, ranks, stats, reporter)

        before = target.size
        with target.changing():
            for expert in experts:
                for done in expert.change(TransformerState(engines[expert.name], ranks) if engines else None):
                    on_progress(f"Converting {expert.name}", done, "")
            attach_loras(target, fused, has_our_blocks=bool(engines))
            for done in quantize_layers(target.text_encoder, place, move) if with_encoder else ():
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
        quantize=first.recipe.quantization.format if first and first.recipe.quantization else None,
        compile=first.compiled.backend if first else None,
        attention=first.attention_backend.name if first and first.attention_backend else None,
        text_encoder="int8" if with_encoder else None,
        ranks=ranks.size if ranks else 1,
        bytes_before=before,
        bytes_after=target.size,
        seconds=seconds,
        lines=reporter.lines,
        warnings=reporter.warnings,
        guard=stats,
        vae=with_vae,
    )


def _engines(
    experts: list[Expert], settings: Settings, ranks: Ranks | None, stats: GuardStats, reporter: Reporter
) -> dict[str, Engine]:
    """By expert. None where fusing is all that is asked, which leaves the stock blocks."""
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
        recipe = agreed.recipe(config, device, dtype, reporter)
        built[config, dtype] = build(recipe, config, device, dtype, reporter=reporter, stats=stats)
    return {name: built[key] for name, key in configs.items()}


def _agreed(
    settings: Settings, ranks: Ranks, config: WanConfig, device: torch.device, dtype: torch.dtype, reporter: Reporter
) -> Settings:
    """Each rank has its own timings. FP8 changes the dtype that ranks exchange, so all of them take it or none."""
    if settings.quantize != "auto":
        return settings
    with reporter.trying(Topic.QUANTIZE, "matmul") as check:
        kernel = choose_matmul("auto", device, dtype, BlockWork(config.width, config.feed_forward), check).kernel
    is_fp8 = kernel is not None and kernel.format == "fp8"
    all_are = bool(ranks.gather(torch.full((1, 1), float(is_fp8), device=device), ranks.size).all())
    return settings if kernel is None else replace(settings, quantize="fp8" if all_are else "int8")


def _wants_int8(value: str | bool | None, target: PipelineTarget) -> bool:
    choice = step("text_encoder", value, ("auto", "int8"))
    if choice == "int8" and target.text_encoder is None:
        raise WanSprintError("text_encoder is int8, and there is no text encoder here. Leave it out.")
    if wanted := choice is not None and target.text_encoder is not None:
        torchao("quantization")
    return wanted
