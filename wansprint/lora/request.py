"""Reads LoRAs as programs and the command line name them, and collects what they add to one expert."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path, PurePosixPath
from typing import Any

from ..util.codes import CodedWarning
from ..util.errors import WanSprintError
from ..util.hub import REPOSITORY, fetch_file, fetch_if_there
from .delta import Delta, in_fixed_order, widened
from .experts import no_part_text, part_for
from .file import LoraFile, read_lora
from .layer import Shapes
from .match import lora_warnings, match_lora
from .stack import AddedLora, stack_warnings

MAX_STRENGTH = 100
# Trainers give these names to every file, so only its folder identifies it.
GENERIC_NAMES = ("adapter_model", "pytorch_lora_weights", "high_noise_model", "low_noise_model")
ON_HUB = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


@dataclass(frozen=True)
class Lora:
    source: str | os.PathLike[str]
    """A file's path or `hf://owner/repository/file`. If `file` is given, a folder or a Hub repository."""
    strength: float | tuple[float, float] = 1.0
    """One strength for every expert, or a pair for the high-noise and the low-noise one."""
    file: str | None = field(default=None, kw_only=True)
    revision: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.source, (str, os.PathLike)):
            raise WanSprintError(f"A LoRA's source is a path or a Hub repository, not {type(self.source).__name__}.")
        is_pair = isinstance(self.strength, (tuple, list)) and len(self.strength) == 2
        values: Any = self.strength if is_pair else [self.strength]
        if not all(isinstance(value, Real) and abs(float(value)) <= MAX_STRENGTH for value in values):
            raise WanSprintError(
                f"The strength of {self.file or self.source} is a number from -{MAX_STRENGTH} to {MAX_STRENGTH}, or "
                f"a pair of them for the high-noise and the low-noise expert, not {self.strength!r}."
            )

    def strength_for(self, expert: str | None) -> float:
        """Returns the strength for the `high` or the `low` expert, or with None for a model that has no experts."""
        if not isinstance(self.strength, (tuple, list)):
            return float(self.strength)
        if expert is None:
            raise WanSprintError(
                f"{self.file or self.source} has two strengths, and this model has one expert. Give one, and write a "
                "fraction with a point."
            )
        return float(self.strength[1 if expert == "low" else 0])

    def read(self) -> LoraFile:
        found = ON_HUB.fullmatch(str(self.source))
        if found:
            return _from_hub(found[1], found[3], found[2] or self.revision)
        path = Path(self.source).expanduser()
        if self.file and not path.exists() and REPOSITORY.fullmatch(str(self.source)):
            return _from_hub(str(self.source), self.file, self.revision)
        path /= self.file or ""
        if not path.is_file():
            raise WanSprintError(
                f"The LoRA {path} is {'a folder' if path.is_dir() else 'not there'}. Give the path of a .safetensors "
                "file, or for the Hub hf://owner/repository/file.safetensors."
            )
        return read_lora(path, f"{path.parent.name}/{path.name}" if path.name.startswith(GENERIC_NAMES) else path.name)


@dataclass(frozen=True)
class Fusion:
    deltas: Mapping[str, tuple[Delta, ...]]
    """The changes of all LoRAs by parameter name, at their strengths."""
    loras: tuple[AddedLora, ...]
    lines: tuple[str, ...]
    warnings: tuple[CodedWarning, ...]

    def check_no_control(self, shapes: Shapes) -> None:
        for name, deltas in self.deltas.items():
            shape = widened(tuple(shapes[name]), deltas)
            if shape != tuple(shapes[name]):
                raise WanSprintError(
                    f"A control LoRA gives {name} {shape[1]} channels, which only ComfyUI's nodes fill. "
                    "Use that LoRA in ComfyUI."
                )


def as_loras(loras: object) -> list[Lora]:
    """Accepts one LoRA or several, each a `Lora`, a path, a (path, strength) pair, or a dict of `Lora`'s fields."""
    if loras is None:
        return []
    if isinstance(loras, (str, os.PathLike, Lora, Mapping)) or _is_pair(loras):
        return [_as_lora(loras)]
    if not isinstance(loras, Iterable):
        raise WanSprintError(f"loras is a list of paths or of wansprint.Lora, not {type(loras).__name__}.")
    return [_as_lora(item) for item in loras]


def fusion_for(
    files: Sequence[tuple[Lora, LoraFile]],
    shapes: Shapes,
    expert: str | None,
    baked: Sequence[AddedLora] = (),
    model_file: str = "",
    applies: Callable[[int, str], bool] = lambda *_: True,
) -> Fusion:
    """Matches the files to one expert. `applies(index, name)` tells whether that file may change that parameter."""
    deltas: dict[str, list[Delta]] = defaultdict(list)
    loras = []
    lines = []
    warnings: list[CodedWarning] = []
    for index, (lora, whole) in enumerate(files):
        strength = lora.strength_for(expert)
        if not strength:
            continue
        file = part_for(whole, expert)
        if file is None:
            lines.append(no_part_text(whole, expert))
            continue
        match = match_lora(file, shapes)
        for name, found in match.deltas.items():
            deltas[name] += [replace(each, strength=strength) for each in found if each.scale and applies(index, name)]
        loras.append(match.added(strength))
        lines.append(match.describe(strength, expert))
        warnings += lora_warnings(file, match, strength, expert, not isinstance(lora.strength, (tuple, list)))
    ordered = {name: tuple(in_fixed_order(found)) for name, found in deltas.items()}
    return Fusion(ordered, tuple(loras), tuple(lines), (*warnings, *stack_warnings(loras, baked, model_file)))


def _is_pair(item: object) -> bool:
    """Tells a (path, strength) pair, whose strength may itself be a pair, from a list of two LoRAs."""
    if not isinstance(item, (tuple, list)) or len(item) != 2:
        return False
    return all(isinstance(value, Real) for value in (item[1] if isinstance(item[1], (tuple, list)) else item[1:]))


def _as_lora(item: Any) -> Lora:
    if isinstance(item, Lora):
        return item
    try:
        if isinstance(item, Mapping):
            return Lora(**item)
        return Lora(*item) if isinstance(item, (tuple, list)) else Lora(item)
    except TypeError:
        raise WanSprintError(
            f"A LoRA is a path, (path, strength), or has the fields source, strength, file and revision: not {item!r}."
        ) from None


def _from_hub(repository: str, file: str, revision: str | None) -> LoraFile:
    path = fetch_file(repository, file, revision)
    if path.name.startswith("adapter_model"):
        fetch_if_there(repository, str(PurePosixPath(file).with_name("adapter_config.json")), revision)
    return read_lora(path, f"{repository}/{file}")
