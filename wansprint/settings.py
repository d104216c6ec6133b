"""What a program or a command asks for, the recipe that it comes to, and what the user is told of it."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .attention.choice import MODES, AttentionPlan
from .compile.options import BACKENDS, Compilation, resolve_options
from .errors import WanSprintError
from .model.outline import Outline
from .quantize.choice import FORMATS, choose_kernel
from .quantize.plan import Quantization, parse_blocks
from .recipe import Recipe

OnProgress = Callable[[str, float, str], None]
"""Gets a stage's name, the share of it that is done, and a detail. It cancels by raising."""


def no_progress(stage: str, done: float, detail: str) -> None:
    pass


@dataclass
class Account:
    """What was chosen and why, for the user."""

    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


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

    def recipe(self, outline: Outline, device: torch.device, dtype: torch.dtype, account: Account) -> Recipe:
        options, kept = resolve_options(self.preset, self.options), parse_blocks(self.keep_blocks, outline.blocks)
        compilation = None if self.compile is None else Compilation(self.compile, options)
        attention = None if self.attention is None else AttentionPlan.of(self.attention, self.tolerance)
        if self.quantize is None:
            return Recipe(None, compilation, attention)
        choice = choose_kernel(self.quantize, device, dtype, frozenset((outline.width, outline.feed_forward)))
        account.warnings += choice.warnings(device)
        if choice.kernel is None:
            return Recipe(None, compilation, attention)
        quantization = Quantization(choice.kernel.name, kept)
        blocks = f"{outline.blocks - len(kept)} of {outline.blocks} blocks"
        account.lines.append(f"{quantization.form.value}, scaled per row, in {blocks}. {choice.why}".strip())
        return Recipe(quantization, compilation, attention)
