"""Shares the card and the RAM among a job's models, so that a run of videos reads as little as the sizes allow.

Where RAM holds all the files, there is nothing to share, and each model gets the whole card in its turn. Otherwise a
part of each stays on the card for good, and so needs no RAM. A denoiser is read in every step, so it must have room
for all of its weights while it runs. The others keep only what that leaves.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..util.pages import available_ram

# The libraries' code and the video's frames need this much of the RAM that looks free.
RAM_MARGIN = 2560 << 20
# If something has to be read for each video, this much RAM is left for reading it ahead.
READ_AHEAD = 2 << 30
# Sampling a 480p video takes about this much of a card.
USUAL_ACTIVATIONS = 4 << 30


class Footprint(NamedTuple):
    """The bytes of one model."""

    in_file: float
    on_card: float
    is_denoiser: bool = True
    """Any other model, such as the text encoder, is read once for each video."""

    @property
    def ratio(self) -> float:
        """The bytes of the file that one byte on the card stands for."""
        return self.in_file / self.on_card


class Share(NamedTuple):
    """What a model keeps while the others run."""

    on_card: float
    cached: float
    """These bytes of its file stay in RAM."""
    reread: float
    """These are read from the disk for each video."""


def ram_for_files() -> int:
    return max(0, available_ram() - RAM_MARGIN)


def plan_job(models: Sequence[Footprint], vram: float, ram: float) -> list[Share]:
    """Returns each model's share of `vram` bytes for weights, and of `ram` bytes for files."""
    shares = _shares(models, vram, ram)
    if any(share.reread for share in shares):
        return _shares(models, vram, max(0, ram - READ_AHEAD))
    return shares


def _shares(models: Sequence[Footprint], vram: float, ram: float) -> list[Share]:
    denoisers = {index: model for index, model in enumerate(models) if model.is_denoiser}
    count = len(denoisers)
    shares = {}
    for index, model in denoisers.items():
        # While another denoiser runs, it may keep its part of what that one leaves of the card and the RAM.
        others = [denoisers[other] for other in denoisers if other != index]
        left = [ram + vram * other.ratio - other.in_file for other in others]
        kept = max(0, min(left) / (count - 1)) if left else model.in_file
        on_card = min(model.on_card, vram / count, kept / model.ratio)
        shares[index] = _share(model, on_card, min(kept - on_card * model.ratio, ram / count))
    vram -= sum(share.on_card for share in shares.values())
    passing = [max(0, share.reread - vram * models[index].ratio) for index, share in shares.items()]
    ram -= sum(share.cached for share in shares.values()) + max(passing, default=0)
    vram = 0 if any(share.on_card < models[index].on_card for index, share in shares.items()) else vram
    for index, model in enumerate(models):
        if index not in shares:
            shares[index] = _share(model, min(model.on_card, vram), ram)
            vram -= shares[index].on_card
            ram -= shares[index].cached
    return [shares[index] for index in range(len(models))]


def _share(model: Footprint, on_card: float, most_cached: float) -> Share:
    rest = round((model.on_card - on_card) * model.ratio)
    cached = min(rest, max(0, round(most_cached)))
    return Share(on_card, cached, rest - cached)
