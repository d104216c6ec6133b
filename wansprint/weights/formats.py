"""Which layers are quantized, to which format, and the kernel that multiplies them."""

import re
from dataclasses import dataclass
from enum import Enum

import torch

from ..kernels.matmul import MATMUL_KERNELS, MatmulKernel
from ..kernels.quantize import FP8, NVFP4
from ..util.errors import WanSprintError
from ..wan.config import WanConfig

BLOCK_LAYER = re.compile(r"(vace_)?blocks\.(\d+)\.(?:self_attn|cross_attn|ffn)\.")
BLOCK_RANGE = re.compile(r"(-?\d{1,4})(?:-(\d{1,4}))?")
MAX_TEXT = 1000


class WeightFormat(Enum):
    """How a linear layer is held and multiplied."""

    PLAIN = "plain"
    FP8_STORED = "FP8 weights, expanded for each matmul"
    FP8 = "FP8 weights and activations"
    INT8 = "INT8 weights and activations"
    INT8_STORED = "INT8 weights, expanded for each matmul"
    NVFP4 = "NVFP4 weights and activations"
    PACKED = "the file's own format, as in GGUF, decoded and fused for each matmul"

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        """What converting the weight gives."""
        dtypes = {
            WeightFormat.FP8: FP8,
            WeightFormat.FP8_STORED: FP8,
            WeightFormat.INT8: torch.int8,
            WeightFormat.INT8_STORED: torch.int8,
            WeightFormat.NVFP4: NVFP4,
        }
        return dtypes.get(self, plain)

    @property
    def quantizes_input(self) -> bool:
        return self in (WeightFormat.FP8, WeightFormat.INT8, WeightFormat.NVFP4)


@dataclass(frozen=True)
class Quantization:
    kernel: str
    """Its name in `MATMUL_KERNELS`, which also gives the format."""
    keep_blocks: frozenset[int] = frozenset()
    keep_vace_blocks: frozenset[int] = frozenset()
    nvfp4_layers: frozenset[str] = frozenset()
    """They stay in that format, which the file has them in."""

    @staticmethod
    def of(kernel: MatmulKernel, kept: frozenset[int], config: WanConfig) -> "Quantization":
        """A VACE block goes with the block that it feeds. They are spread evenly."""
        fed = range(0, config.blocks, config.blocks // config.vace_blocks or 1) if config.vace_blocks else ()
        return Quantization(kernel.name, kept, frozenset(index for index, block in enumerate(fed) if block in kept))

    @property
    def format(self) -> str:
        return MATMUL_KERNELS[self.kernel].format

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat.FP8 if self.format == "fp8" else WeightFormat.INT8

    @property
    def stock_format(self) -> bool:
        return MATMUL_KERNELS[self.kernel].stock_format

    def covers(self, layer: str) -> bool:
        found = BLOCK_LAYER.match(layer)
        return found is not None and int(found[2]) not in (self.keep_vace_blocks if found[1] else self.keep_blocks)


def format_of(layer: str, in_file: WeightFormat, quantization: Quantization | None) -> WeightFormat:
    if quantization is not None and quantization.covers(layer):
        return WeightFormat.NVFP4 if layer in quantization.nvfp4_layers else quantization.weight_format
    # The blocks of a quantized file must not grow. Its few other layers take a LoRA better unrounded.
    return in_file if "blocks." in layer else WeightFormat.PLAIN


def parse_blocks(text: str, count: int) -> frozenset[int]:
    """Block numbers from text such as `0, 1, 37-39`, `blocks.0` or `-1` (the last)."""
    if len(text) > MAX_TEXT:
        raise WanSprintError(f"keep_blocks is longer than {MAX_TEXT} characters. Use ranges, such as 0-3.")
    text = re.sub(r"(?<=\d)(?:\s*[-\u2013]\s+|[-\u2013])(?=\d)", "-", re.sub(r"blocks?\.?", "", text.lower()))
    blocks: set[int] = set()
    for item in re.findall(r"[^\s,;\[\]\uff0c]+", text):
        found = BLOCK_RANGE.fullmatch(item)
        if found is None:
            raise WanSprintError(f"keep_blocks: '{item}' is no block number or range. Write them like 0, 1, 38-39.")
        first, last = int(found[1]), int(found[2] or found[1])
        if not -count <= first <= last < count or first < 0 <= last:
            raise WanSprintError(f"keep_blocks: '{item}' is not among this model's blocks, 0-{count - 1}.")
        blocks.update(block % count for block in range(first, last + 1))
    return frozenset(blocks)
