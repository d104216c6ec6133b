"""Between the engine's deltas and ComfyUI's patch list, where our LoRAs stand beside those of stock loaders."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from ...wansprint.errors import WanSprintError
from ...wansprint.load.trip import Trip
from ...wansprint.lora.delta import Delta, in_fixed_order
from .source import PREFIX

Patch = tuple[float, Any, float, Any, Any]
"""Strength, content, the weight's own strength, offset, function."""


def as_content(delta: Delta, shape: Sequence[int]) -> object:
    if len(delta.factors) == 1:
        return "diff", (delta.factors[0].reshape(shape),)
    up, down = delta.factors
    return LoRAAdapter(set(), (up, down, delta.scale * len(down), None, None, None))


def as_delta(patch: Patch) -> Delta | None:
    """None for a patch that is more than a sum, such as DoRA or a model merge."""
    strength, content, own_strength, offset, function = patch
    if own_strength != 1 or offset is not None or function is not None:
        return None
    if type(content) is LoRAAdapter and all(extra is None for extra in content.weights[3:]):
        up, down, alpha = content.weights[:3]
        if up.shape[1:].numel() == len(down):
            return Delta((up, down), strength * (1.0 if alpha is None else alpha / len(down)))
    if isinstance(content, tuple) and len(content) == 2 and content[0] == "diff" and len(content[1]) == 1:
        return Delta((content[1][0],), strength)
    return None


def misfits(patch: Patch, shape: Sequence[int]) -> bool:
    """A stock loader accepts a LoRA of the wrong size, and stock ComfyUI then leaves such entries out."""
    delta = as_delta(patch)
    return delta is not None and not delta.fits(shape)


def with_patches(trip: Trip, patches: Sequence[Patch]) -> Trip:
    patches = [patch for patch in patches if not misfits(patch, trip.source.shape)]
    deltas = [delta for delta in map(as_delta, patches) if delta is not None]
    if len(deltas) < len(patches):
        return replace(trip, patch=partial(_as_stock_does, patches, PREFIX + trip.name))
    return replace(trip, deltas=tuple(in_fixed_order([delta for delta in deltas if delta.scale])))


def _as_stock_does(patches: Sequence[Patch], key: str, weight: Tensor) -> Tensor:
    """In wiring order, since these patches do not commute."""
    patched = comfy.lora.calculate_weight(patches, weight, key, intermediate_dtype=torch.float32)
    if patched.shape != weight.shape:
        raise WanSprintError(f"A LoRA changes the shape of {key}. Use that LoRA without WanSprint's nodes.")
    return patched
