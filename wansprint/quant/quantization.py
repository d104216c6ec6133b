"""Which format each layer of a model gets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from ..kernels.matmul import SCALED_MM
from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from .format import Format, Plain
from .fp8 import SavedFp8
from .table import NVFP4, kernel_named

BLOCK_LAYER = re.compile(r"(vace_)?blocks\.(\d+)\.(?:self_attn|cross_attn|ffn)\.")
BLOCK_RANGE = re.compile(r"(-?\d{1,4})(?:-(\d{1,4}))?")
MAX_TEXT = 1000


@dataclass(frozen=True)
class Quantization:
    """The part of a recipe that quantizes the layers of a Wan's blocks."""

    kernel: str = SCALED_MM.name
    """The name of the matmul kernel, which also gives the format."""
    keep_blocks: frozenset[int] = frozenset()
    keep_vace_blocks: frozenset[int] = frozenset()
    nvfp4_layers: frozenset[str] = frozenset()
    """The file has these layers in NVFP4, and they stay so."""

    def keeping(self, kept: frozenset[int], config: WanConfig) -> "Quantization":
        """Leaves those blocks unquantized, and with them the VACE blocks that feed them. These are spread evenly."""
        fed = range(0, config.blocks, config.blocks // config.vace_blocks or 1) if config.vace_blocks else ()
        return replace(self, keep_blocks=kept, keep_vace_blocks=frozenset(i for i, at in enumerate(fed) if at in kept))

    @property
    def format(self) -> Format:
        return kernel_named(self.kernel)[0]

    def covers(self, layer: str) -> bool:
        found = BLOCK_LAYER.match(layer)
        return found is not None and int(found[2]) not in (self.keep_vace_blocks if found[1] else self.keep_blocks)

    def format_of(self, layer: str) -> Format | None:
        if not self.covers(layer):
            return None
        return NVFP4 if layer in self.nvfp4_layers else self.format

    def kernel_of(self, layer: str) -> str:
        return NVFP4.kernels[0].name if layer in self.nvfp4_layers else self.kernel

    def other_kernels(self, block: str) -> tuple[tuple[str, str], ...]:
        """Lists the layers that start with the prefix `block` and do not run on `kernel`, each with its own kernel."""
        layers = sorted(layer for layer in self.nvfp4_layers if layer.startswith(block))
        return tuple((layer.removeprefix(block), self.kernel_of(layer)) for layer in layers)

    def describe(self, blocks: int) -> str:
        where = f"{blocks - len(self.keep_blocks)} of {blocks} blocks"
        if self.nvfp4_layers:
            return f"{NVFP4.text} in {len(self.nvfp4_layers)} layers of {where}. Any other has {self.format.text}."
        return f"{self.format.text}, scaled per {self.format.scaling}, in {where}."

    def summary(self) -> str:
        if self.nvfp4_layers:
            return "the file's 4-bit weights"
        return "partly 8-bit weights" if self.keep_blocks else "8-bit weights"

    def saving_remark(self) -> str | None:
        name = NVFP4.name if self.nvfp4_layers else self.format.name
        if name == SavedFp8.name:
            return None
        return f"{name.upper()} is saved as FP8. Keep WanSprint Quantize after the loader of this file."


@dataclass(frozen=True)
class EncoderQuantization:
    """Gives every linear layer of a text encoder one format."""

    format: Format

    def format_of(self, layer: str) -> Format:
        return self.format


def keepable_layers(weights: Mapping[str, torch.Tensor]) -> frozenset[str]:
    """Names those of a loader's layers whose packed format our blocks can multiply as it is."""
    return frozenset(layer for layer, weight in weights.items() if NVFP4.holds(weight))


def saved_format(format: Format, dtype: torch.dtype) -> Format:
    """Returns the format in which such a weight is saved for stock ComfyUI on any card."""
    return Plain(dtype) if isinstance(format, Plain) else SavedFp8()


def parse_blocks(text: str, count: int) -> frozenset[int]:
    """Reads block numbers from text such as `0, 1, 37-39`, `blocks.0` or `-1` (the last)."""
    if len(text) > MAX_TEXT:
        raise WanSprintError(f"keep_blocks is longer than {MAX_TEXT} characters. Use ranges, such as 0-3.")
    text = re.sub(r"(?<=\d)(?:\s*[-\u2013]\s+|[-\u2013])(?=\d)", "-", re.sub(r"blocks?\.?", "", text.lower()))
    blocks: set[int] = set()
    for item in re.findall(r"[^\s,;\[\]\uff0c]+", text):
        found = BLOCK_RANGE.fullmatch(item)
        if found is None:
            raise WanSprintError(f"keep_blocks: '{item}' is no block number or range. Write them like 0, 1, 38-39.")
        first = int(found[1])
        last = int(found[2] or first)
        if not -count <= first <= last < count or first < 0 <= last:
            raise WanSprintError(f"keep_blocks: '{item}' is not among this model's blocks, 0-{count - 1}.")
        blocks.update(block % count for block in range(first, last + 1))
    return frozenset(blocks)
