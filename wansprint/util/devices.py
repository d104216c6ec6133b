"""Chooses a device, measures its free memory, and keeps the CPU from running far ahead of it."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from .errors import WanSprintError


def device_named(name: str | int | torch.device | None) -> torch.device:
    """Resolves a name to a device. None means this rank's GPU, else the current GPU, else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise WanSprintError(f"{name!r} is no device. Write it like cuda, cuda:1 or cpu.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda":  # The result always has an index, so that it compares equal to a tensor's device.
        count = torch.cuda.device_count()
        index = device.index
        if index is None and os.environ.get("LOCAL_RANK", "").isdecimal():  # torchrun sets this.
            index = int(os.environ["LOCAL_RANK"])
        if (index or 0) >= count:
            cards = "card" if count == 1 else "cards"
            raise WanSprintError(f"There is no cuda:{index or 0}: torch sees {count} {cards} here.")
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)
    try:
        return torch.empty(0, device=device).device
    except Exception:  # Each backend that torch was built without fails in its own way.
        raise WanSprintError(f"This torch cannot use the device {device}.") from None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def file_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype that ComfyUI computes a Wan in, and so the default for a single file."""
    return torch.float32 if device.type == "cpu" else torch.float16


def free_memory(device: torch.device) -> float:
    """Returns the free bytes on a GPU, including those that torch's allocator has reserved but does not use."""
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def to_default_stream(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a long-lived tensor on the default stream, since a green context's stream may be destroyed before it."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(torch.cuda.default_stream(device)):
        return tensor.to(device)


class Awaited:
    """A small result on its way from the device. Waiting for it does not wait for work that is launched later."""

    def __init__(self, values: Tensor) -> None:
        self._copy = values.to("cpu", non_blocking=values.is_cuda)
        self._arrived = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def is_there(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def result(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy


class CancelPoint:
    """Checks for a cancel between two pieces of GPU work. `check` cancels by raising.

    Kernel launches are asynchronous, so the CPU would otherwise queue a whole step, and see no cancel while it waits.
    """

    def __init__(self, device: torch.device, check: Callable[[], None]) -> None:
        self._device = device
        self._check = check
        self._previous: torch.cuda.Event | None = None

    def __call__(self) -> None:
        """Waits for all but the last piece, which stays queued so that the GPU is never idle, and then checks."""
        if self._device.type == "cuda":
            previous = self._previous
            self._previous = torch.cuda.current_stream(self._device).record_event()
            if previous is not None:
                previous.synchronize()
        self._check()
