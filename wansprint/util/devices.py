"""Devices: which one to use, its free memory, and keeping the CPU close behind it."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from .errors import WanSprintError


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


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def free_memory(device: torch.device) -> float:
    """With what torch's allocator holds and does not use."""
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def local_rank() -> int | None:
    """torchrun's number for this process on its machine."""
    text = os.environ.get("LOCAL_RANK", "")
    return int(text) if text.isdecimal() else None


def lasting(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, in the default stream's memory: the current stream may be a green context's, and end first."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(torch.cuda.default_stream(device)):
        return tensor.to(device)


class CancelPoint:
    """Launches return at once. Left alone, the CPU would queue a whole step, and see no cancel while it waits."""

    def __init__(self, device: torch.device, check: Callable[[], None]) -> None:
        """`check` cancels by raising."""
        self._device, self._check = device, check
        self._earlier: torch.cuda.Event | None = None

    def __call__(self) -> None:
        """Between two pieces of work. The last piece stays queued, so the GPU is never idle."""
        if self._device.type == "cuda":
            earlier, self._earlier = self._earlier, torch.cuda.current_stream(self._device).record_event()
            if earlier is not None:
                earlier.synchronize()
        self._check()
