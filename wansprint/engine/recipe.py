"""What is to be done to a model. Nodes, programs and commands write a recipe, and `build` carries it out."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch

from ..attention.choice import MODES, AttentionPlan
from ..compile.options import BACKENDS, Compilation, resolve_options
from ..kernels.matmul import KITCHEN_FP8
from ..kernels.select import BlockWork
from ..lora.request import Fusion
from ..lora.stack import AddedLora
from ..util.errors import WanSprintError
from ..wan.block import BlockConfig
from ..wan.config import WanConfig
from ..weights.formats import Quantization, WeightFormat, parse_blocks
from ..weights.matmul_choice import FORMATS, choose_matmul
from .host import Host
from .reporter import DETAIL, Reporter, Topic
from .runner import BlockRunner


class Scheduler(Protocol):
    """An executor of `wansprint.graph`."""

    @property
    def mode(self) -> str: ...

    def schedule(self, runner: BlockRunner) -> BlockRunner: ...


@dataclass(frozen=True)
class Recipe:
    quantization: Quantization | None = None
    compilation: Compilation | None = None
    attention: AttentionPlan | None = None
    loras: tuple[AddedLora, ...] = ()
    """From any loader, for the record. The host holds their tensors."""
    execution: Scheduler | None = None

    @property
    def replaces_blocks(self) -> bool:
        """Fusing changes only weights, and attention can be swapped in the stock blocks."""
        return any(step is not None for step in (self.quantization, self.compilation, self.execution))

    def block_config(self, config: WanConfig, quantized: bool) -> BlockConfig:
        kernel = self.quantization.kernel if self.quantization and quantized else None
        return BlockConfig(config.heads, config.eps, kernel)


def plan_quantization(
    format: str,
    keep_blocks: str,
    config: WanConfig,
    device: torch.device,
    dtype: torch.dtype,
    reporter: Reporter,
    host: Host,
    nvfp4_layers: frozenset[str] = frozenset(),
) -> Quantization | None:
    """None where `auto` finds nothing worth using. `nvfp4_layers` are those that the host would multiply in NVFP4."""
    kept, work = parse_blocks(keep_blocks, config.blocks), BlockWork(config.width, config.feed_forward)
    with reporter.trying(Topic.QUANTIZE, "matmul") as check:
        make_room = partial(host.make_room, device)
        choice = choose_matmul(format, device, dtype, work, check, make_room=make_room, has_nvfp4=bool(nvfp4_layers))
    reporter.warn_all(Topic.QUANTIZE, choice.warnings(device))
    if choice.timed:
        reporter.say(Topic.QUANTIZE, choice.timed, DETAIL)
    if choice.kernel is None:
        return None
    quantization = Quantization.of(choice.kernel, kept, config)
    blocks, name = f"{config.blocks - len(kept)} of {config.blocks} blocks", quantization.weight_format.value
    text = f"{name}, scaled per {'tensor' if choice.kernel is KITCHEN_FP8 else 'row'}, in {blocks}."
    if choice.keeps_nvfp4:
        layers = frozenset(filter(quantization.covers, nvfp4_layers))
        quantization = replace(quantization, nvfp4_layers=layers)
        text = f"{WeightFormat.NVFP4.value} in {len(layers)} layers of {blocks}. Any other has {name}."
    sentences = [text, choice.why]
    if kept:
        sentences.append(f"Kept as in the file: blocks {', '.join(map(str, sorted(kept)))}.")
    reporter.say(Topic.QUANTIZE, " ".join(filter(None, sentences)))
    return quantization


def step(name: str, value: object, choices: Sequence[str]) -> str | None:
    """None where it is to be left out."""
    if value is None or value is False or value == "none":
        return None
    if value is not True and value not in choices:
        raise WanSprintError(f"{name} is one of {', '.join(choices)} or none, not {str(value)[:60]!r}.")
    return "auto" if value is True else str(value)


@dataclass(frozen=True)
class Settings:
    """As users give them. None leaves a step out."""

    quantize: str | None = None
    compile: str | None = None
    attention: str | None = None
    keep_blocks: str = ""
    preset: str = "fast"
    options: str = ""
    tolerance: float = 0.0

    @staticmethod
    def of(
        quantize: str | bool | None,
        compile: str | bool | None,
        attention: str | bool | None,
        keep_blocks: str | Iterable[int],
        preset: str,
        options: str | Mapping[str, object],
        tolerance: float,
    ) -> "Settings":
        """Checks all that it can without a model."""
        kept = (
            keep_blocks
            if isinstance(keep_blocks, str)
            else str(keep_blocks if isinstance(keep_blocks, int) else [*keep_blocks])
        )
        text = options if isinstance(options, str) else json.dumps(options, default=str)
        format, backend = step("quantize", quantize, FORMATS), step("compile", compile, ("auto", *BACKENDS))
        mode = step("attention", attention, tuple(MODES))
        resolve_options(preset, text)
        AttentionPlan.of(mode or "auto", tolerance)
        return Settings(format, backend, mode, kept, preset, text, tolerance)

    def recipe(self, config: WanConfig, device: torch.device, dtype: torch.dtype, reporter: Reporter) -> Recipe:
        parse_blocks(self.keep_blocks, config.blocks)  # a mistake is named even where nothing is quantized
        quantization = None
        if self.quantize:
            quantization = plan_quantization(self.quantize, self.keep_blocks, config, device, dtype, reporter, Host())
        compilation = Compilation(self.compile, resolve_options(self.preset, self.options)) if self.compile else None
        attention = AttentionPlan.of(self.attention, self.tolerance) if self.attention else None
        return Recipe(quantization, compilation, attention)


QUALITIES = {
    "exact": Settings(None, "auto", "exact"),
    "balanced": Settings("auto", "auto", "auto"),
    "fastest": Settings("auto", "auto", "sparse"),
}


def report_fusion(fusion: Fusion, reporter: Reporter) -> Fusion:
    for line in fusion.lines:
        reporter.say(Topic.FUSE, line)
    reporter.warn_all(Topic.FUSE, fusion.warnings)
    return fusion
