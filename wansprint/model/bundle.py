"""One block's weights in one tensor of bytes. It moves in one copy, and a cast of the model leaves it whole."""

from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate

import torch
from torch import Tensor

from ..load.trip import Trip, arrivals, finish
from ..load.upload import ALIGNMENT
from .graphs import Weights
from .weights import scale_name


class Bundling:
    def __init__(self, outlines: Weights) -> None:
        """`outlines` give each weight's shape and dtype."""
        self.outlines = outlines
        *starts, self.size = accumulate((-(-t.nbytes // ALIGNMENT) * ALIGNMENT for t in outlines.values()), initial=0)
        self._starts = dict(zip(outlines, starts, strict=True))

    def views(self, bundle: Tensor) -> dict[str, Tensor]:
        return {
            name: bundle[start : start + outline.nbytes].view(outline.dtype).view(outline.shape)
            for (name, outline), start in zip(self.outlines.items(), self._starts.values(), strict=True)
        }

    def filled(self, prefix: str, trips: Sequence[Trip], device: torch.device) -> Tensor:
        """The trips' names are those of the weights, after `prefix`."""
        views = self.views(bundle := torch.zeros(self.size, dtype=torch.uint8, device=device))
        with closing(arrivals(trips, device, pinned=True)) as arrived:
            for trip in arrived:
                name, (values, scale) = trip.name.removeprefix(prefix), finish(trip)
                views[name].copy_(values)
                if scale is not None:
                    views[scale_name(name)].copy_(scale)
        return bundle
