"""Frames on their way to the card and back, while it goes on working."""

import functools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

FRAMES_UNDER_WAY = 6


def to_device(frame: Tensor, device: torch.device, pinned: bool) -> Tensor:
    """A copy, which may be overwritten."""
    if pinned and frame.is_cpu and device.type == "cuda":
        staged = torch.empty(frame.shape, dtype=frame.dtype, pin_memory=True).copy_(frame)
        return staged.to(device, non_blocking=True)
    return frame.to(device, copy=True, memory_format=torch.contiguous_format)


class FrameWriter:
    """A thread fills the video in RAM, since the first write to each of its pages is slow."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="wansprint-frames")
        self._writes: deque[Future[None]] = deque()

    def write(self, target: Tensor, frame: Tensor) -> None:
        if not (self._pinned and frame.is_cuda and target.is_cpu):
            target.copy_(frame)
            return
        if len(self._writes) == FRAMES_UNDER_WAY:
            self._writes.popleft().result()
        frame = frame.contiguous()
        is_done = torch.cuda.current_stream(frame.device).record_event()
        self._writes.append(self._thread.submit(_copy, target, frame, is_done))

    def close(self) -> None:
        self._thread.shutdown()
        for write in self._writes:
            write.result()


@torch.inference_mode()
def _copy(target: Tensor, frame: Tensor, is_done: torch.cuda.Event) -> None:
    """On a stream of its own. It holds the frame until it has arrived, so that no other tensor gets that memory."""
    with torch.cuda.stream(stream := _side_stream(frame.device)):
        stream.wait_event(is_done)
        staged = frame.to("cpu", non_blocking=True)
        stream.synchronize()
    target.copy_(staged)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
