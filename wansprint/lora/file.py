"""A LoRA file's tensors, or an error that says what is wrong with the file."""

import math
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from ..errors import WanSprintError, first_line

# What failed downloads and other formats start with, in lower case.
IMPOSTORS = (
    ((b"<!doctype", b"<html", b"<?xml"), "is a web page, not a LoRA. Download the file itself, not the page about it."),
    ((b"version https://git-lfs",), "is a Git LFS pointer, not a LoRA. Run `git lfs pull`, or download the file."),
    ((b"pk\x03\x04",), "is a zip archive or a pickled checkpoint. Use a .safetensors LoRA, or the stock LoRA loader."),
)


@dataclass(frozen=True, eq=False)
class LoraFile:
    name: str
    tensors: dict[str, Tensor]


def read_lora(path: Path) -> LoraFile:
    """The tensors stay mapped from the file."""
    try:
        tensors = safetensors.torch.load_file(path)
    except OSError as error:
        raise WanSprintError(f"{path.name} cannot be read: {first_line(error)}") from None
    except safetensors.SafetensorError as error:
        raise WanSprintError(f"{path.name} {_diagnose(path, error)}") from None
    for key, tensor in tensors.items():
        if not _is_finite(tensor):
            raise WanSprintError(f"{path.name} is damaged: {key} holds NaN or infinity. Get a good copy of the file.")
    return LoraFile(path.name, tensors)


def _is_finite(tensor: Tensor) -> bool:
    # A sum is the fastest test, but it can overflow, and has no FP8 kernel.
    return (tensor.itemsize > 1 and math.isfinite(tensor.sum())) or bool(tensor.float().isfinite().all())


def _diagnose(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        return "is empty. Download it again."
    for signatures, verdict in IMPOSTORS:
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(signatures):
            return verdict
    if start[8:9] == b"{":
        return f"is cut off or damaged ({first_line(error)}). Download it again."
    return f"is not a safetensors file ({first_line(error)}). Download it again, or use the stock LoRA loader."
