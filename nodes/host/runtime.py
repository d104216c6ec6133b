"""What the shell's layers need from the MODEL that is loaded."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from comfy.cli_args import args

from ...wansprint.attention.exact import Attention
from ...wansprint.attention.guard import Tally
from ...wansprint.attention.probe import Site
from ...wansprint.load.trip import make_trips
from ...wansprint.quantize.fp8 import Matrix
from ...wansprint.recipe import Recipe
from .notes import Notes
from .patches import Patch, with_patches
from .source import PREFIX, Source
from .toggle import Toggle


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

    def bring(self, wanted: Iterable[tuple[str, torch.dtype]]) -> Generator[Matrix, None, None]:
        """Each named tensor on the device, patched, in the given dtype."""
        trips = [
            with_patches(self.source.trip(name, dtype), self.patches.get(PREFIX + name, ())) for name, dtype in wanted
        ]
        return make_trips(trips, self.device, pinned=not args.disable_pinned_memory)
