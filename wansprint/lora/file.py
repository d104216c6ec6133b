"""A LoRA file's tensors and PEFT's settings, or an error that says what is wrong with the file.

PEFT's files hold no alpha among their tensors: that is in the metadata, or in a file beside them.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ..util.errors import WanSprintError, first_line
from ..util.tensor_file import read_tensors

# Where diffusers and finetrainers put them.
METADATA_KEYS = ("lora_adapter_metadata", "lora_config")
MAX_BYTES = 4 << 20
# PEFT takes regular expressions for layers. Trainers write plain names, and only those are run here.
PLAIN_NAME = re.compile(r"\^?[\w.]*")


@dataclass(frozen=True)
class LayerSetting:
    """A number, and others for the layers whose names end in a key."""

    default: float | None = None
    by_layer: Mapping[str, tuple[int, float]] = field(default_factory=dict)
    """With each key's position, since the first match counts."""

    def of(self, layer: str) -> float | None:
        parts = layer.split(".")
        endings = [f"^{layer}", *(".".join(parts[start:]) for start in range(len(parts)))]
        found = [self.by_layer[ending] for ending in endings if ending in self.by_layer]
        return min(found)[1] if found else self.default


@dataclass(frozen=True)
class LoraConfig:
    alpha: LayerSetting = LayerSetting()
    rank: LayerSetting = LayerSetting()
    rank_stabilized: bool = False

    def scale(self, layer: str, rank: int | None) -> float:
        """`rank` is None where the tensors do not show one."""
        alpha, divisor = self.alpha.of(layer), rank or self.rank.of(layer)
        if alpha is None or not divisor:
            return 1.0
        return alpha / (abs(divisor) ** 0.5 if self.rank_stabilized else divisor)


def config_beside(path: Path) -> Path | None:
    beside = path.with_name("adapter_config.json")
    return beside if path.name.startswith("adapter_model") and beside.is_file() else None


def read_config(path: Path, name: str, metadata: Mapping[str, str]) -> LoraConfig:
    try:
        settings = _settings(path, metadata)
        # A pipeline's file names the component before each setting.
        settings = {key.removeprefix("transformer."): value for key, value in settings.items()}
        alpha = _setting(settings.get("lora_alpha", settings.get("alpha")), settings.get("alpha_pattern"))
        rank = _setting(settings.get("r"), settings.get("rank_pattern")) if "alpha" in settings else LayerSetting()
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise WanSprintError(
            f"{name}: its PEFT settings cannot be read ({first_line(error)}), so its strength is unknown. "
            "Get a good copy of the file."
        ) from None
    return LoraConfig(alpha, rank, settings.get("use_rslora") is True)


def _settings(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    for key in METADATA_KEYS:
        if key in metadata:
            return json.loads(metadata[key])
    if beside := config_beside(path):
        if beside.stat().st_size > MAX_BYTES:
            raise ValueError(f"{beside.name} is larger than {MAX_BYTES >> 20} MB")
        return json.loads(beside.read_bytes())
    return {"lora_alpha": metadata.get("lora_alpha")}


def _setting(default: Any, patterns: Mapping[str, Any] | None) -> LayerSetting:
    by_layer: dict[str, tuple[int, float]] = {}
    for position, (pattern, value) in enumerate((patterns or {}).items()):
        name = pattern.replace("\\.", ".").removeprefix(".*.").removesuffix("$")
        if not PLAIN_NAME.fullmatch(name):
            raise ValueError(f"the pattern {pattern} is no plain layer name")
        by_layer.setdefault(name, (position, _number(value)))
    return LayerSetting(None if default is None else _number(default), by_layer)


def _number(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is no finite number")
    return number


@dataclass(frozen=True, eq=False)
class LoraFile:
    name: str
    tensors: dict[str, Tensor]
    config: LoraConfig = field(default_factory=LoraConfig)


def read_lora(path: Path, name: str | None = None) -> LoraFile:
    """The tensors stay mapped from the file. `name` is what users know it by."""
    name = name or path.name
    tensors, metadata = read_tensors(path, name)
    for key, tensor in tensors.items():
        if not _is_finite(tensor):
            raise WanSprintError(f"{name} is damaged: {key} holds NaN or infinity. Get a good copy of the file.")
    has_alphas = any(key.endswith(".alpha") for key in tensors)
    return LoraFile(name, tensors, LoraConfig() if has_alphas else read_config(path, name, metadata))


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    # A sum is the fastest test, but it can overflow, and has no FP8 kernel.
    return (tensor.itemsize > 1 and math.isfinite(tensor.sum())) or bool(tensor.float().isfinite().all())
