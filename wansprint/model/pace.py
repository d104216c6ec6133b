"""Keeps the CPU close behind the GPU, so that a cancel is seen.

Launches return at once. Left alone, the CPU would queue a whole step, and then sit in one long wait for it.
"""

from collections.abc import Callable

import torch


class Pace:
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
