"""What the shell's layers need from the MODEL that is loaded."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from torch import Tensor

from ...wansprint.attention.exact import Attention
from ...wansprint.attention.guard import Tally
from ...wansprint.attention.probe import Site
from ...wansprint.load.conveyor import Conveyor
from ...wansprint.load.trip import Trip, make_trips
from ...wansprint.model.footprint import Split
from ...wansprint.model.pace import Pace
from ...wansprint.quantize.fp8 import Matrix
from ...wansprint.recipe import Recipe
from .notes import Notes
from .patches import Patch, with_patches
from .pinning import may_pin
from .source import Source
from .toggle import Toggle

Shell = Any
"""One of ComfyUI's modules with its weights on meta, and with `runtime`, `linears` and `small_tensors`."""


@dataclass
class Runtime:
    """It never refers to the shell or its patchers: a cycle would hold the weights until a garbage collection."""

    source: Source
    device: torch.device
    dtype: torch.dtype
    recipe: Recipe = field(default_factory=Recipe)
    notes: Notes = field(default_factory=Notes)
    patches: Mapping[str, Sequence[Patch]] = field(default_factory=dict)
    toggle: Toggle | None = None
    attention: dict[Site, Attention] = field(default_factory=dict)
    """The Attention node's choices for this sampling."""
    tally: Tally = field(default_factory=Tally)
    packed: dict[str, Tensor] = field(default_factory=dict)
    """Sources that are kept on the device in the file's own codes, so that their trips start there."""
    streaming: int = 0
    """The bytes that the conveyor holds at most."""
    splits: dict[object, list[Split]] = field(default_factory=dict)
    """For this sampling: the one in use, and then the leaner ones."""
    conveyor: Conveyor = field(init=False)
    pace: Pace = field(init=False)

    def __post_init__(self) -> None:
        self.conveyor = Conveyor((), self.device, pinned=False)
        self.pace = Pace(self.device, throw_exception_if_processing_interrupted)

    def stream(self, absent: Sequence[tuple[str, torch.dtype]]) -> None:
        """From now on, these are the weights that are not ready on the device."""
        self.conveyor.release()
        self.conveyor, self.splits = Conveyor(absent, self.device, bool(absent) and self.pinned), {}
        self.pace = Pace(self.device, throw_exception_if_processing_interrupted)

    @property
    def pinned(self) -> bool:
        return may_pin(self.device)

    def trip(self, name: str, dtype: torch.dtype) -> Trip:
        trip, key = self.source.trip(name, dtype), self.source.prefix + name
        rotate = dtype == torch.int8 and self.recipe.quantization is not None
        return with_patches(
            replace(trip, source=self.packed.get(name, trip.source), rotate=rotate), key, self.patches.get(key, ())
        )

    def bring(self, wanted: Iterable[tuple[str, torch.dtype]]) -> Generator[Matrix, None, None]:
        """Each named tensor on the device, patched, in the given dtype."""
        return make_trips([self.trip(name, dtype) for name, dtype in wanted], self.device, self.pinned)
