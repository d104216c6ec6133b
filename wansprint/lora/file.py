"""A LoRA file's tensors, or an error that says what is wrong with the file."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ..errors import WanSprintError
from ..tensor_file import read_tensors
from .config import Config, read_config


@dataclass(frozen=True, eq=False)
class LoraFile:
    name: str
    tensors: dict[str, Tensor]
    config: Config = field(default_factory=Config)


def read_lora(path: Path, name: str | None = None) -> LoraFile:
    """The tensors stay mapped from the file. `name` is what users know it by."""
    name = name or path.name
    tensors, metadata = read_tensors(path, name)
    for key, tensor in tensors.items():
        if not _is_finite(tensor):
            raise WanSprintError(f"{name} is damaged: {key} holds NaN or infinity. Get a good copy of the file.")
    has_alphas = any(key.endswith(".alpha") for key in tensors)
    return LoraFile(name, tensors, Config() if has_alphas else read_config(path, name, metadata))


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    # A sum is the fastest test, but it can overflow, and has no FP8 kernel.
    return (tensor.itemsize > 1 and math.isfinite(tensor.sum())) or bool(tensor.float().isfinite().all())
