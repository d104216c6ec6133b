"""Decodes a GGUF weight with our kernel where that gives the very values that its loader would."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..kernels import gguf
from ..kernels.select import selector
from .format import Shape

PROBED_BLOCKS = 131


@dataclass(frozen=True)
class GgufDecoder:
    """Serves one loader's weights of one type. The loader's own code takes up to a dozen passes over a weight."""

    kind: str
    by_loader: Callable[[Shape, Tensor], Tensor]
    _in_fp16: dict[torch.device, bool | None] = field(default_factory=dict)
    """How the kernel has to round to equal the loader. It is None if neither way does."""

    def __call__(self, shape: Shape, blocks: Tensor) -> Tensor:
        if not blocks.is_cuda or self.kind not in gguf.LAYOUTS:
            return self.by_loader(shape, blocks)
        if blocks.device not in self._in_fp16:
            self._in_fp16[blocks.device] = self._rounding(blocks.device)
        in_fp16 = self._in_fp16[blocks.device]
        if in_fp16 is None:
            return self.by_loader(shape, blocks)
        return gguf.decode(blocks, gguf.LAYOUTS[self.kind], in_fp16).view(shape)

    def _rounding(self, device: torch.device) -> bool | None:
        layout = gguf.LAYOUTS[self.kind]
        blocks = gguf.random_blocks(layout, PROBED_BLOCKS).to(device)
        expected = self.by_loader((PROBED_BLOCKS, layout.values), blocks).flatten()
        for in_fp16 in (True, False):

            def differing(in_fp16: bool = in_fp16) -> float:
                return float((gguf.decode(blocks, layout, in_fp16) != expected).sum())

            key = (layout, in_fp16, device, expected.cpu().numpy().tobytes())
            if selector.probe(key, device, differing, limit=1).failure is None:
                return in_fp16
        return None
