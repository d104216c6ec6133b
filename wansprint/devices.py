"""The device and dtype to use, where no ComfyUI decides."""

import torch

from .errors import WanSprintError
from .parallel.ranks import local_rank


def device_named(name: str | int | torch.device | None) -> torch.device:
    """By default this rank's card, else the current card, else the CPU. A card always has its index."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name is None else name)
    except (RuntimeError, TypeError):
        raise WanSprintError(f"{name!r} is no device. Write it like cuda, cuda:1 or cpu.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda":
        count = torch.cuda.device_count()
        index = next((n for n in (device.index, local_rank()) if n is not None), None)
        if (index or 0) >= count:
            raise WanSprintError(f"There is no cuda:{index or 0}: torch sees {count} card{'s' * (count != 1)} here.")
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)
    try:
        return torch.empty(0, device=device).device
    except Exception:  # each backend that is not built in fails in its own way
        raise WanSprintError(f"This torch cannot use the device {device}.") from None


def free_memory(device: torch.device) -> float:
    """With what torch's allocator holds and does not use."""
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
