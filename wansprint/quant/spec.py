"""What a weight is made from: a file's tensor, and the LoRAs and patches that change it."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..lora.delta import Delta, add_all, widened


@dataclass(frozen=True, eq=False)
class WeightSpec:
    name: str
    source: Tensor
    """The tensor as the file or the host holds it. It is only ever read."""
    source_scale: float = 1.0
    """The scale of an FP8 source."""
    deltas: tuple[Delta, ...] = ()
    decode: Callable[[Tensor], Tensor] | None = None
    """Makes a new fp32 tensor from a source that is not plain numbers, such as GGUF's."""
    patch: Callable[[Tensor], Tensor] | None = None
    """Applies a change that is more than a sum. It gets the fp32 weight, and may overwrite it."""
    decoded_shape: tuple[int, ...] | None = None
    centre: Tensor | None = None
    """The constant part [columns] of the layer's input, which is subtracted before the input is rounded."""
    remembered: Tensor | None = None
    """The format's `remembered_part`, from an earlier conversion of the same weight."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the converted weight."""
        return widened(self.decoded_shape or tuple(self.source.shape), self.deltas)

    @property
    def file_size(self) -> int:
        """The bytes of the source. One of comfy-kitchen's tensors holds several."""
        parts = self.source.state_dict("").values() if hasattr(self.source, "state_dict") else [self.source]
        return sum(part.nbytes for part in parts)

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    @property
    def is_untouched(self) -> bool:
        return not (self.deltas or self.patch or self.decode)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that have to be on the device before the weight can be converted there."""
        of_deltas = [tensor for delta in self.deltas for tensor in delta.tensors]
        return [self.source, *of_deltas, *(each for each in (self.centre, self.remembered) if each is not None)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "WeightSpec":
        rest = iter(tensors[1:])
        deltas = tuple(delta.with_tensors(rest) for delta in self.deltas)
        centre = None if self.centre is None else next(rest)
        return replace(self, source=tensors[0], deltas=deltas, centre=centre, remembered=next(rest, None))

    def summed(self) -> Tensor:
        """Adds every change to the source, in a new fp32 tensor that counts in multiples of `source_scale`.

        Leaving that scale out folds the dequantizing into each LoRA's matmul.
        """
        if self.decode:
            weight = self.decode(self.source).contiguous()
        else:
            weight = self.source.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        weight = add_all(self.deltas, weight, self.source_scale)
        return self.patch(weight.mul_(self.source_scale)).div_(self.source_scale) if self.patch else weight

    def values(self) -> Tensor:
        """Returns the weight with every change, in a new fp32 tensor."""
        weight = self.summed()
        return weight if self.source_scale == 1 else weight.mul_(self.source_scale)
