"""Keeps in RAM the one small tensor of a converted weight that takes the most launches to compute.

A weight that is streamed, or loaded again for each video, then needs only its LoRAs' products and one kernel.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from ..quant.format import Format, Weight
from ..quant.spec import WeightSpec


class _Entry(NamedTuple):
    settings: tuple[object, ...]
    factors: list["weakref.ref[Tensor]"]
    part: Tensor


class RememberedParts:
    """Has one entry for each weight of a source. It is valid for the same format, LoRAs and version of the source."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._on_device: dict[str, _Entry] = {}

    def find(self, spec: WeightSpec, format: Format, version: int) -> Tensor | None:
        entry = self._entries.get(spec.name)
        if entry is None or spec.patch or entry.settings != _settings(spec, format, version):
            return None
        is_same = all(known() is factor for known, factor in zip(entry.factors, _factors(spec), strict=True))
        return entry.part if is_same else None

    def note(self, spec: WeightSpec, result: Weight, version: int) -> None:
        """Notes the result of a spec whose tensors are the source's own. It is found after the next `collect`."""
        part = result.format.remembered_part
        if part and not spec.patch:
            factors = [weakref.ref(factor) for factor in _factors(spec)]
            self._on_device[spec.name] = _Entry(_settings(spec, result.format, version), factors, result.parts[part])

    def collect(self) -> None:
        """Copies the noted tensors to RAM together, since each copy waits for the device."""
        noted = self._on_device
        self._on_device = {}
        if noted:
            parts = [entry.part for entry in noted.values()]
            copies = torch.cat(parts).cpu().split([len(part) for part in parts])
            for (name, entry), copy in zip(noted.items(), copies, strict=True):
                self._entries[name] = entry._replace(part=copy)


def _factors(spec: WeightSpec) -> list[Tensor]:
    return [tensor for delta in spec.deltas for tensor in delta.tensors]


def _settings(spec: WeightSpec, format: Format, version: int) -> tuple[object, ...]:
    deltas = [(delta.method, delta.scale, delta.strength, len(delta.tensors)) for delta in spec.deltas]
    return format, version, deltas
