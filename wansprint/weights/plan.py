"""The format and the size that each of a model's tensors gets, and which weights fit on the card."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

import torch

from ..quant.format import Format, Plain
from ..quant.quantization import EncoderQuantization, Quantization
from .centres import is_centred
from .source import TensorInfo
from .streaming import keeping_rank

AnyQuantization = Quantization | EncoderQuantization | None


class Residency(Enum):
    """What the card holds of a weight."""

    NOTHING = "it is copied and converted for each matmul"
    PACKED = "the file's own format, which is converted for each matmul"
    READY = "the converted weight"


class WeightPlan:
    """Each tensor's format and sizes. They follow from the shapes and the recipe, so it reads no weight."""

    def __init__(self, tensors: Mapping[str, TensorInfo], quantization: AnyQuantization, dtype: torch.dtype) -> None:
        self.tensors = tensors
        self.quantization = quantization
        self.dtype = dtype
        self.formats = {name: self._format_of(name, info) for name, info in tensors.items()}
        self.sizes = {name: self._sizes_of(name, info) for name, info in tensors.items()}
        """The bytes of each way to hold a tensor on the card. The ways are in order of speed, and so of size."""
        self.linears = [name for name, info in tensors.items() if info.is_linear]
        self.small = [name for name, info in tensors.items() if not (info.is_linear or info.is_table)]
        self.size = self.size_of(tensors)

    def fastest(self, name: str) -> Residency:
        return [*self.sizes[name]][-1]

    def size_of(self, names: Iterable[str]) -> int:
        """Returns the bytes of these tensors when each is held in its fastest way."""
        return sum(self.sizes[name][self.fastest(name)] for name in names)

    def is_centred(self, name: str) -> bool:
        return is_centred(name, self.formats[name])

    def keeping_order(self) -> list[str]:
        return sorted(self.linears, key=keeping_rank)

    def residencies(self, budget: float) -> dict[str, Residency]:
        """Decides what the card holds of each linear weight, beside all the small tensors.

        Every layer gets its smallest way before any gets a larger one, since decoding is cheaper than a copy from RAM.
        """
        budget -= self.size_of(self.small)
        chosen = dict.fromkeys(self.keeping_order(), Residency.NOTHING)
        for rank in range(len(Residency)):
            for name, residency in chosen.items():
                ways = [*self.sizes[name].items()]
                if rank >= len(ways):
                    continue
                faster, size = ways[rank]
                more = size - self.sizes[name].get(residency, 0)
                if more <= budget:
                    chosen[name] = faster
                    budget -= more
        return chosen

    def _format_of(self, name: str, info: TensorInfo) -> Format:
        if not info.is_linear:
            return info.format
        quantized = self.quantization and self.quantization.format_of(name.removesuffix(".weight"))
        # The blocks of a quantized file must not grow. Its few other layers take a LoRA better unrounded.
        return quantized or (info.format.with_dtype(self.dtype) if "blocks." in name else Plain(self.dtype))

    def _sizes_of(self, name: str, info: TensorInfo) -> dict[Residency, int]:
        format = self.formats[name]
        if info.is_table:
            return {Residency.NOTHING: 0}
        if format.is_packed:
            return {Residency.PACKED: info.file_size}
        size = format.size(info.shape, self.is_centred(name))
        if info.format.is_packed and info.file_size < size:
            return {Residency.PACKED: info.file_size, Residency.READY: size}
        return {Residency.READY: size}


class StreamingMemory(NamedTuple):
    """The bytes that streaming a block takes on the card."""

    sources: int
    """One block's unconverted weights and LoRAs."""
    results: int
    """One block's converted weights."""
    work: int
    """The temporaries of converting one layer."""
    ahead: int
    """The next block's converted weights."""

    @property
    def held(self) -> int:
        """While a block runs, the card holds its results, the next block's, and the sources of the one after."""
        return self.results + self.ahead + self.sources
