"""Copies from RAM or a mapped file to a GPU, ahead of the work that needs them.

A thread packs tensors into a few pinned pieces with all cores, while the card fetches the last piece on a stream of its
own. A direct copy from a mapped file would use one core, and a model's thousands of small tensors a transfer each.
"""

import functools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate

import torch
from torch import Tensor

from .page_cache import Reads, page_cache

PIECES = 4
PIECE_BYTES = 32 << 20
PINNED_BYTES = PIECES * PIECE_BYTES
"""No more RAM than this is ever pinned for one card."""
BATCH_BYTES = 96 << 20
BATCHES_AHEAD = 2
ALIGNMENT = 256
THREADED_DEVICES = ("cuda",)
"""Any other device gets a plain `to`, which on a CPU copies nothing."""

Group = Sequence[Tensor]


def aligned_offsets(tensors: Iterable[Tensor]) -> tuple[list[int], int]:
    """Lays tensors out in one buffer. Returns where each starts, and the buffer's size."""
    *offsets, size = accumulate((-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors), initial=0)
    return offsets, size


class Transfer:
    """Starts copying groups of tensors to a device, beside whatever the current stream does next."""

    def __init__(self, groups: Sequence[Group], device: torch.device, pinned: bool) -> None:
        self._groups = groups
        self._tensors = [tensor for group in groups for tensor in group]
        self._device = device
        self._sending: Future[None] | None = None
        self._reads = page_cache.read(self._tensors)
        if device.type not in THREADED_DEVICES:
            return
        tensors = list(filter(_is_packable, self._tensors))
        self._offsets, total = aligned_offsets(tensors)
        # The buffer belongs to the current stream, so that it is reused like any other. Earlier work may still use it.
        self._buffer = torch.empty(total, dtype=torch.uint8, device=device)
        unused = torch.get_device_module(device).Event()
        unused.record(torch.get_device_module(device).current_stream(device))
        worker = CopyWorker.of(device)
        self._sending = worker.thread.submit(
            worker.send, tensors, self._offsets, self._buffer, unused, pinned, self._reads
        )

    def open(self) -> list[list[Tensor]]:
        """Waits for the copy, and returns the tensors on the device. Copy what you keep, since they share a buffer."""
        page_cache.wait(self._reads, self._device)
        if self._sending is None:
            arrived = [[tensor.to(self._device) for tensor in group] for group in self._groups]
        else:
            self._sending.result()
            arrived = self._unpacked()
        page_cache.uploaded(self._tensors)
        return arrived

    def _unpacked(self) -> list[list[Tensor]]:
        starts = iter(self._offsets)

        def unpack(tensor: Tensor) -> Tensor:
            if not _is_packable(tensor):
                return tensor.to(self._device)
            return self._buffer.narrow(0, next(starts), tensor.nbytes).view(tensor.dtype).view(tensor.shape)

        return [[unpack(tensor) for tensor in group] for group in self._groups]

    def discard(self) -> None:
        """Cancels the copy or waits for it, so that only this object holds the buffer."""
        if self._sending is not None and not self._sending.cancel():
            wait([self._sending])


def upload_ahead(groups: Sequence[Group], device: torch.device, pinned: bool) -> Generator[list[Tensor], None, None]:
    """Yields each group on the device. Copy what you keep, since the tensors share a buffer."""
    pending: deque[Transfer] = deque()
    try:
        for batch in _batches(groups):
            pending.append(Transfer(batch, device, pinned))
            if len(pending) > BATCHES_AHEAD:
                yield from pending.popleft().open()
        while pending:
            yield from pending.popleft().open()
    finally:
        for transfer in pending:
            transfer.discard()


def _is_packable(tensor: Tensor) -> bool:
    """A tensor subclass, or a tensor that is on a card already, moves itself."""
    return tensor.is_cpu and type(tensor) is Tensor and tensor.numel() > 0


def _batches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    batch = []
    size = 0
    for group in groups:
        batch.append(group)
        size += sum(tensor.nbytes for tensor in group if _is_packable(tensor))
        if size >= BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


class CopyWorker:
    """A card's copying thread, with its stream and its pinned pieces."""

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "CopyWorker":
        return CopyWorker(device)

    def __init__(self, device: torch.device) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="wansprint-upload")
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream(device)
        self._pieces: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    @torch.inference_mode()
    def send(
        self,
        tensors: list[Tensor],
        offsets: list[int],
        buffer: Tensor,
        unused: torch.cuda.Event,
        pinned: bool,
        reads: Reads,
    ) -> None:
        """Copies the tensors into the buffer. It holds that until the copy is done, so that nothing reuses it."""
        wait(reads)
        sources = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
        with self._backend.stream(self._stream):
            unused.wait(self._stream)
            try:
                if pinned:
                    for start in range(0, len(buffer), PIECE_BYTES):
                        self._send_piece(sources, offsets, start, buffer[start : start + PIECE_BYTES])
                else:
                    for source, offset in zip(sources, offsets, strict=True):
                        buffer.narrow(0, offset, source.numel()).copy_(source)
            finally:
                done = self._backend.Event()
                done.record(self._stream)
                done.synchronize()

    def _send_piece(self, sources: list[Tensor], offsets: list[int], start: int, target: Tensor) -> None:
        if len(self._pieces) < PIECES:
            piece = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=target.is_cuda)
            copied = self._backend.Event()
        else:
            piece, copied = self._pieces.popleft()
        self._pieces.append((piece, copied))
        copied.synchronize()
        end = start + target.numel()
        for source, offset in zip(sources, offsets, strict=True):
            low = max(start, offset)
            high = min(end, offset + source.numel())
            if low < high:
                piece[low - start : high - start].copy_(source[low - offset : high - offset])
        target.copy_(piece[: end - start], non_blocking=True)
        copied.record(self._stream)
