"""What is to be done to a model. Nodes, programs and commands write a recipe, and `build` carries it out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch

from ..attention.choice import MODES, AttentionPlan
from ..compile.options import BACKENDS, Compilation, resolve_options
from ..forecast.plan import ForecastPlan
from ..kernels.select import BlockWork
from ..lora.request import Fusion
from ..lora.stack import AddedLora
from ..quant.choice import choose_matmul
from ..quant.quantization import Quantization, keepable_layers, parse_blocks
from ..quant.table import format_names
from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from .block import BlockConfig
from .host import Host
from .reporter import DETAIL, Reporter, Topic
from .runner import BlockRunner


class Scheduler(Protocol):
    """An executor of `wansprint.graph`."""

    @property
    def mode(self) -> str: ...

    def schedule(self, runner: BlockRunner) -> BlockRunner: ...


class BlockKind(NamedTuple):
    """The ways in which one block's code can differ from another's."""

    quantized: bool
    split: bool = False
    """A split block leaves its two attentions to the host's code, so that another node's patch on them applies."""
    other_kernels: tuple[tuple[str, str], ...] = ()


def block_prefix(config: WanConfig, block: int) -> str:
    """Returns how the names of a block's weights start. VACE's blocks count on after the model's own."""
    return f"blocks.{block}." if block < config.blocks else f"vace_blocks.{block - config.blocks}."


@dataclass(frozen=True)
class Recipe:
    quantization: Quantization | None = None
    compilation: Compilation | None = None
    attention: AttentionPlan | None = None
    loras: tuple[AddedLora, ...] = ()
    """The LoRAs of any loader, for the record. The host holds their tensors."""
    execution: Scheduler | None = None
    forecast: ForecastPlan | None = None
    set_by: Mapping[Topic, str] = field(default_factory=dict, repr=False, compare=False)
    """The node that set each part, where one is there for that part alone. What Optimize chose has no entry."""

    @property
    def replaces_blocks(self) -> bool:
        """Whether the blocks have to be ours. Fusing changes only weights, and stock blocks can take our attention."""
        return any(step is not None for step in (self.quantization, self.compilation, self.execution))

    def block_kind(self, config: WanConfig, block: int, split: bool = False) -> BlockKind:
        prefix = block_prefix(config, block)
        if self.quantization is None or not self.quantization.covers(f"{prefix}ffn.0"):
            return BlockKind(False, split)
        return BlockKind(True, split, self.quantization.other_kernels(prefix))

    def block_config(self, config: WanConfig, kind: BlockKind) -> BlockConfig:
        kernel = self.quantization.kernel if self.quantization and kind.quantized else None
        return BlockConfig(config.heads, config.eps, kernel, kind.other_kernels)


def plan_quantization(
    format: str,
    keep_blocks: str,
    config: WanConfig,
    device: torch.device,
    dtype: torch.dtype,
    reporter: Reporter,
    host: Host,
    as_stored: Mapping[str, torch.Tensor] | None = None,
) -> Quantization | None:
    """Chooses the format and its kernel, and says why. It returns None where `auto` finds nothing worth using.

    `as_stored` has the weights, by layer, that the host would multiply in the file's own packed format.
    """
    kept = parse_blocks(keep_blocks, config.blocks)
    work = BlockWork(config.width, config.feed_forward)
    keepable = keepable_layers(as_stored or {})
    with reporter.trying(Topic.QUANTIZE, "matmul") as check:
        make_room = partial(host.make_room, device)
        choice = choose_matmul(format, device, dtype, work, check, make_room=make_room, has_nvfp4=bool(keepable))
    reporter.warn_all(Topic.QUANTIZE, choice.warnings(device))
    if choice.timed:
        reporter.say(Topic.QUANTIZE, choice.timed, DETAIL)
    if choice.kernel is None:
        return None
    quantization = choice.quantization(kept, config, keepable)
    sentences = [quantization.describe(config.blocks), choice.why]
    if kept:
        sentences.append(f"Kept as in the file: blocks {', '.join(map(str, sorted(kept)))}.")
    reporter.say(Topic.QUANTIZE, " ".join(filter(None, sentences)))
    return quantization


def step(name: str, value: object, choices: Sequence[str]) -> str | None:
    """Reads a user's choice for one step. It returns None if the step is to be left out."""
    if value is None or value is False or value == "none":
        return None
    if value is not True and value not in choices:
        raise WanSprintError(f"{name} is one of {', '.join(choices)} or none, not {str(value)[:60]!r}.")
    return "auto" if value is True else str(value)


def forecast_tolerance(value: object) -> float | None:
    """Reads a user's choice for the forecast, which is on, off or a tolerance."""
    if value is None or value is False or value == "none":
        return None
    return ForecastPlan.of(0 if value is True or value == "auto" else value).tolerance


@dataclass(frozen=True)
class Settings:
    """The settings as users give them. None leaves a step out."""

    quantize: str | None = None
    compile: str | None = None
    attention: str | None = None
    keep_blocks: str = ""
    preset: str = "fast"
    options: str = ""
    tolerance: float = 0.0
    forecast: float | None = None
    """The forecast's tolerance, where 0 is the default one."""

    @staticmethod
    def of(
        quantize: str | bool | None,
        compile: str | bool | None,
        attention: str | bool | None,
        keep_blocks: str | Iterable[int],
        preset: str,
        options: str | Mapping[str, object],
        tolerance: float,
        forecast: object = None,
    ) -> "Settings":
        """Checks all that it can without a model."""
        kept = str(keep_blocks if isinstance(keep_blocks, (str, int)) else [*keep_blocks])
        text = options if isinstance(options, str) else json.dumps(options, default=str)
        format = step("quantize", quantize, format_names())
        backend = step("compile", compile, ("auto", *BACKENDS))
        mode = step("attention", attention, tuple(MODES))
        resolve_options(preset, text)
        AttentionPlan.of(mode or "auto", tolerance)
        return Settings(format, backend, mode, kept, preset, text, tolerance, forecast_tolerance(forecast))

    def forecast_plan(self) -> ForecastPlan | None:
        return None if self.forecast is None else ForecastPlan.of(self.forecast)

    def compilation(self) -> Compilation | None:
        return Compilation(self.compile, resolve_options(self.preset, self.options)) if self.compile else None

    def attention_plan(self, by_quality: bool = False) -> AttentionPlan | None:
        """A sparse mode that only a quality has asked for falls back to `auto` where it cannot run."""
        if self.attention is None:
            return None
        return replace(
            AttentionPlan.of(self.attention, self.tolerance), or_auto=by_quality and self.attention == "sparse"
        )

    def recipe(self, config: WanConfig, device: torch.device, dtype: torch.dtype, reporter: Reporter) -> Recipe:
        parse_blocks(self.keep_blocks, config.blocks)  # so that a mistake is named even where nothing is quantized
        quantization = None
        if self.quantize:
            quantization = plan_quantization(self.quantize, self.keep_blocks, config, device, dtype, reporter, Host())
        return Recipe(quantization, self.compilation(), self.attention_plan())


QUALITIES = {
    "exact": Settings(None, "auto", "exact"),
    "balanced": Settings("auto", "auto", "auto"),
    "fastest": Settings("auto", "auto", "sparse", forecast=0.0),
}


def settings_for(quality: str) -> Settings:
    if not isinstance(quality, str) or quality not in QUALITIES:
        raise WanSprintError(f"quality is one of {', '.join(QUALITIES)}, not {quality!r}.")
    return QUALITIES[quality]


def report_fusion(fusion: Fusion, reporter: Reporter) -> Fusion:
    for line in fusion.lines:
        reporter.say(Topic.FUSE, line)
    reporter.warn_all(Topic.FUSE, fusion.warnings)
    return fusion
