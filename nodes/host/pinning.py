"""Counts the pinned pieces that uploads go through against ComfyUI's limit on pinned RAM."""

import comfy.model_management as manager
import torch

from ...wansprint.load.upload import PINNED_BYTES

_counted: set[torch.device] = set()


def may_pin(device: torch.device) -> bool:
    """The limit is -1 with --disable-pinned-memory. Once counted, the pieces stay until the server ends."""
    if device.type == "cuda" and device not in _counted:
        if hasattr(manager, "ensure_pin_registerable"):  # since dynamic VRAM, which pins up to the limit
            manager.ensure_pin_registerable(PINNED_BYTES)
        if manager.TOTAL_PINNED_MEMORY + PINNED_BYTES <= manager.MAX_PINNED_MEMORY:
            manager.TOTAL_PINNED_MEMORY += PINNED_BYTES
            _counted.add(device)
    return device in _counted
