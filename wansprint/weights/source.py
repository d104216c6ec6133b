"""Where a model's unconverted weights come from, and the patches that are applied to them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quant.format import CHANNEL_DTYPE, Format, Plain, Shape
from ..quant.sources import readable_on
from ..quant.spec import WeightSpec
from ..util.pages import Pages
from .centres import centres_of, parameters_for
from .convert import converted
from .remembered import RememberedParts
from .streaming import group_of


class TensorInfo(NamedTuple):
    shape: Shape
    format: Format
    """The format that it has where no recipe quantizes it."""
    is_linear: bool = False
    """Only a linear layer's weight can be quantized or streamed."""
    file_size: int = 0
    is_table: bool = False
    """A table of embeddings is never loaded. Its rows are read from the source."""


class WeightSource(ABC):
    """A host's view of a model's tensors, under Wan's own names. They are only ever read."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self.tensors = tensors
        self.remembered = RememberedParts()
        self._centres: dict[str, Tensor] = {}
        self._centres_version: int | None = None

    @abstractmethod
    def spec(self, name: str, tensor: Tensor | None = None) -> WeightSpec:
        """Describes a tensor with no patches, or `tensor` in its place. Do not keep it: the host may move a tensor."""

    @property
    def version(self) -> int:
        """It changes whenever the tensors may have been changed in place."""
        return 0

    @property
    def is_mapped(self) -> bool:
        """Tells whether the weights lie in a mapped file, and not in a copy of it. The largest one stands for all."""
        largest = max(self.tensors, key=lambda name: self.tensors[name].file_size)
        return Pages.of(self.spec(largest).source) is not None

    def centre(self, name: str, device: torch.device, pinned: bool) -> Tensor:
        """Returns the centre of a block's weight, in RAM. It comes from the source alone, so no patch changes it."""
        if name not in self._centres or self._centres_version != self.version:
            self.find_centres([name], device, pinned)
        return self._centres[name]

    def find_centres(self, names: Iterable[str], device: torch.device, pinned: bool) -> None:
        """Computes the centres of those weights' blocks in one pass, which is far faster than one block at a time."""
        if self._centres_version != self.version:
            self._centres = {}
            self._centres_version = self.version
        blocks = dict.fromkeys(f"{group_of(name)}." for name in names if name not in self._centres)
        needed = {block: parameters_for(block, self.tensors) for block in blocks}
        jobs = [(self.spec(name), Plain(torch.float32)) for each in needed.values() for name in each]
        centres: dict[str, Tensor] = {}
        with closing(converted(jobs, device, pinned)) as results:
            for block, parameters in needed.items():
                centres |= centres_of(block, {name: next(results).values for name in parameters})
        if centres:
            copies = torch.cat(list(centres.values())).to("cpu", CHANNEL_DTYPE).split(list(map(len, centres.values())))
            self._centres |= zip(centres, copies, strict=True)


class Tensors(WeightSource):
    """A source of plain tensors that stay where they are."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__({name: plain_info(tensor, tensor.ndim == 2) for name, tensor in values.items()})
        self._values = values

    def spec(self, name: str, tensor: Tensor | None = None) -> WeightSpec:
        return WeightSpec(name, self._values[name] if tensor is None else tensor)


class Specs(WeightSource):
    """A source of a mapped file's tensors, each with its scales."""

    def __init__(
        self, specs: Mapping[str, WeightSpec], tensors: Mapping[str, TensorInfo], device: torch.device
    ) -> None:
        super().__init__(tensors)
        self._specs = {name: readable_on(device, specs[name]) for name in tensors}

    def spec(self, name: str, tensor: Tensor | None = None) -> WeightSpec:
        return self._specs[name] if tensor is None else WeightSpec(name, tensor)


def plain_info(tensor: Tensor, is_linear: bool = False) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), Plain(tensor.dtype), is_linear, tensor.nbytes)


@dataclass(frozen=True, eq=False)
class Patches:
    """What is changed in a source's tensors. Here the changes are deltas, and a host may have kinds of its own."""

    changes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors that stand in for the source's."""

    def apply(self, spec: WeightSpec) -> WeightSpec:
        return replace(spec, deltas=tuple(self.changes.get(spec.name, ())))

    def are_same(self, changes: Sequence[Any], others: Sequence[Any]) -> bool:
        """Tells whether two lists of changes give the same weight. It reads no tensor."""

        def identity(deltas: Sequence[Any]) -> list[object]:
            return [(*map(id, delta.tensors), delta.scale, delta.strength) for delta in deltas]

        return identity(changes) == identity(others)

    def differing(self, other: "Patches") -> set[str]:
        """Names the tensors that the two patch differently."""
        return self.differing_lists(self.changes, other.changes) | self.replaced_differently(other)

    def differing_lists(self, ours: Mapping[str, Sequence[Any]], theirs: Mapping[str, Sequence[Any]]) -> set[str]:
        names = set() if ours is theirs else {*ours, *theirs}
        return {name for name in names if not self.are_same(ours.get(name, ()), theirs.get(name, ()))}

    def replaced_differently(self, other: "Patches") -> set[str]:
        names = {*self.replaced, *other.replaced}
        return {name for name in names if self.replaced.get(name) is not other.replaced.get(name)}
