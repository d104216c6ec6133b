"""Which layers are quantized, to which format, and the kernel that multiplies them."""

import math
import re
from dataclasses import dataclass
from enum import Enum

import torch

from ..kernels.matmul import (
    MATMUL_KERNELS,
    MatmulKernel,
    fastest_matmul,
    kernels_for,
    why_not,
)
from ..kernels.quantize import FP8
from ..kernels.select import selector
from ..util.codes import Code, CodedWarning
from ..util.errors import WanSprintError
from ..wan.config import WanConfig

BLOCK_LAYER = re.compile(r"(vace_)?blocks\.(\d+)\.(?:self_attn|cross_attn|ffn)\.")
BLOCK_RANGE = re.compile(r"(-?\d{1,4})(?:-(\d{1,4}))?")
MAX_TEXT = 1000

FORMATS = ("auto", "fp8", "int8")


class WeightFormat(Enum):
    """How a linear layer is held and multiplied."""

    PLAIN = "plain"
    FP8_STORED = "FP8 weights, expanded for each matmul"
    FP8 = "FP8 weights and activations"
    INT8 = "INT8 weights and activations"
    INT8_STORED = "INT8 weights, expanded for each matmul"
    PACKED = "the file's own format, as in GGUF, decoded and fused for each matmul"

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        """What converting the weight gives."""
        dtypes = {
            WeightFormat.FP8: FP8,
            WeightFormat.FP8_STORED: FP8,
            WeightFormat.INT8: torch.int8,
            WeightFormat.INT8_STORED: torch.int8,
        }
        return dtypes.get(self, plain)

    @property
    def quantizes_input(self) -> bool:
        return self in (WeightFormat.FP8, WeightFormat.INT8)


@dataclass(frozen=True)
class Quantization:
    kernel: str
    """Its name in `MATMUL_KERNELS`, which also gives the format."""
    keep_blocks: frozenset[int] = frozenset()
    keep_vace_blocks: frozenset[int] = frozenset()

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

    def covers(self, layer: str) -> bool:
        found = BLOCK_LAYER.match(layer)
        return found is not None and int(found[2]) not in (self.keep_vace_blocks if found[1] else self.keep_blocks)


def format_of(layer: str, in_file: WeightFormat, quantization: Quantization | None) -> WeightFormat:
    if quantization is not None and quantization.covers(layer):
        return quantization.weight_format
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


@dataclass(frozen=True)
class MatmulChoice:
    kernel: MatmulKernel | None
    """None where `auto` found nothing worth using."""
    why: str
    """What `auto` chose or passed over."""

    def warnings(self, device: torch.device) -> list[CodedWarning]:
        if self.kernel is None:
            return [CodedWarning(Code.NOT_QUANTIZED, self.why)]
        saves_time = self.kernel.native or device.type == "cpu"
        text = f"This card does better with {self.kernel.text}, so INT8 saves no time."
        return [] if saves_time else [CodedWarning(Code.INT8_NO_FASTER, text)]


def choose_matmul(
    format: str, device: torch.device, dtype: torch.dtype, sizes: frozenset[int] = frozenset()
) -> MatmulChoice:
    """`sizes` are those of the layers. A named format that cannot run raises."""
    if format not in FORMATS:
        raise WanSprintError(f"format is one of {', '.join(FORMATS)}, not {format!r}.")
    selector.begin_run()
    causes = {}
    for name in FORMATS[1:] if format == "auto" else [format]:
        rows = [kernel for kernel in kernels_for(device) if kernel.format == name]
        failures = {kernel: _misfit(kernel, sizes) or why_not(kernel, device, dtype) for kernel in rows}
        working = [kernel for kernel, failure in failures.items() if failure is None]
        if not working:
            causes[name] = str(failures[rows[0]])
            continue
        best = fastest_matmul(working, device, dtype)
        if format != "auto":
            return MatmulChoice(best, "")
        if best.native or device.type == "cpu":
            because = f", since {causes['fp8']}" if causes else f", since it works on {device}"
            return MatmulChoice(best, f"auto chose {name.upper()}{because}.")
        causes[name] = f"{device} has no INT8 kernel that is faster than 16 bits"
    if format != "auto":
        raise WanSprintError(f"{format.upper()} cannot run: {causes[format]}\nOr set format to auto.")
    return MatmulChoice(None, f"Not quantized: {'; '.join(dict.fromkeys(causes.values()))}")


def _misfit(kernel: MatmulKernel, sizes: frozenset[int]) -> str | None:
    if math.gcd(*sizes) % kernel.alignment:
        return f"{kernel.format.upper()} needs layers whose sizes are multiples of {kernel.alignment}"
    return None
