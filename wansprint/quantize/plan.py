"""Which layers are quantized."""

import re
from dataclasses import dataclass
from enum import Enum

import torch

from ..errors import WanSprintError
from .fp8 import FP8
from .product import KERNELS

BLOCK_LAYER = re.compile(r"(vace_)?blocks\.(\d+)\.(?:self_attn|cross_attn|ffn)\.")
BLOCK_RANGE = re.compile(r"(-?\d{1,4})(?:-(\d{1,4}))?")
MAX_TEXT = 1000


class Form(Enum):
    """How a linear layer is held and multiplied."""

    PLAIN = "plain"
    FP8_STORED = "FP8 weights, expanded for each product"
    FP8 = "FP8 weights and activations"
    INT8 = "INT8 weights and activations"
    INT8_STORED = "INT8 weights, expanded for each product"
    PACKED = "the file's own codes, as in GGUF, decoded and fused for each product"

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        """What the weight's trip gives."""
        codes = {Form.FP8: FP8, Form.FP8_STORED: FP8, Form.INT8: torch.int8, Form.INT8_STORED: torch.int8}
        return codes.get(self, plain)

    @property
    def multiplies_codes(self) -> bool:
        return self in (Form.FP8, Form.INT8)


@dataclass(frozen=True)
class Quantization:
    kernel: str
    """Its name in `product.KERNELS`, which also gives the format."""
    keep_blocks: frozenset[int] = frozenset()
    keep_vace_blocks: frozenset[int] = frozenset()

    @property
    def form(self) -> Form:
        return Form.FP8 if KERNELS[self.kernel].codes == FP8 else Form.INT8

    def covers(self, layer: str) -> bool:
        found = BLOCK_LAYER.match(layer)
        return found is not None and int(found[2]) not in (self.keep_vace_blocks if found[1] else self.keep_blocks)


def form_of(layer: str, in_file: Form, quantization: Quantization | None) -> Form:
    if quantization is not None and quantization.covers(layer):
        return quantization.form
    # The blocks of a quantized file must not grow. Its few other layers take a LoRA better unrounded.
    return in_file if "blocks." in layer else Form.PLAIN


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
