"""Copies from RAM or a mapped file to a GPU, ahead of the work that needs them.

A few threads pack tensors into pinned pieces, while the card fetches the finished ones on a stream of its own. A direct
copy from a mapped file would use one core, and a model's thousands of small tensors a transfer each. torch's own copy
would keep every core spinning, and slow the thread that launches the kernels.
"""

import ctypes
import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import accumulate
from queue import SimpleQueue

import torch
from torch import Tensor

from .page_cache import POLL_SECONDS, Reads, page_cache

PIECES = 8
# One thread copies about 4 GB/s. Two cores are left for launching kernels and for reading files.
PACKERS = min(max(4, torch.get_num_threads() - 2), PIECES)
PIECE_BYTES = 16 << 20
PINNED_BYTES = PIECES * PIECE_BYTES
"""No more RAM than this is ever pinned for one card."""
BATCH_BYTES = 96 << 20
BATCHES_AHEAD = 2
ALIGNMENT = 256
SMALL_BYTES = 64 << 10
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
        tensors = sorted(filter(_is_packable, self._tensors), key=lambda tensor: tensor.nbytes > SMALL_BYTES)
        offsets, total = aligned_offsets(tensors)
        self._offsets = dict(zip(map(id, tensors), offsets, strict=True))
        self._small_bytes = aligned_offsets(tensor for tensor in tensors if tensor.nbytes <= SMALL_BYTES)[1]
        # The buffer belongs to the current stream, so that it is reused like any other. Earlier work may still use it.
        self._buffer = torch.empty(total, dtype=torch.uint8, device=device)
        unused = torch.get_device_module(device).Event()
        unused.record(torch.get_device_module(device).current_stream(device))
        worker = CopyWorker.of(device)
        self._sending = worker.thread.submit(worker.send, tensors, offsets, self._buffer, unused, pinned, self._reads)

    def arrives_before(self, is_due: Callable[[], bool]) -> bool:
        """Waits for the copy until `is_due()` holds, and tells whether it has ended."""
        while self._sending is not None and not self._sending.done():
            if is_due():
                return False
            wait([self._sending], POLL_SECONDS)
        return True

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
        # A result keeps its centre, which must not keep the whole buffer alive.
        small = self._buffer[: self._small_bytes].clone()

        def unpack(tensor: Tensor) -> Tensor:
            if not _is_packable(tensor):
                return tensor.to(self._device)
            buffer = small if tensor.nbytes <= SMALL_BYTES else self._buffer
            return buffer.narrow(0, self._offsets[id(tensor)], tensor.nbytes).view(tensor.dtype).view(tensor.shape)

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
    """A card's copying threads, with their stream and their pinned pieces."""

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> "CopyWorker":
        return CopyWorker(device)

    def __init__(self, device: torch.device) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="wansprint-upload")
        self._packers = ThreadPoolExecutor(PACKERS, thread_name_prefix="wansprint-pack")
        self._backend = torch.get_device_module(device)
        self._stream = self._backend.Stream(device)
        # A thread that waits for a blocking event sleeps. Otherwise it would spin.
        self._new_event = partial(torch.cuda.Event, blocking=True) if device.type == "cuda" else self._backend.Event
        self._pieces: SimpleQueue[tuple[Tensor | None, torch.cuda.Event]] = SimpleQueue()
        for _ in range(PIECES):
            self._pieces.put((None, self._new_event()))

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
        sources = [tensor.contiguous() for tensor in tensors]
        with self._backend.stream(self._stream):
            unused.wait(self._stream)
            try:
                if pinned:
                    self._send_pieces(sources, offsets, buffer)
                else:
                    for source, offset in zip(sources, offsets, strict=True):
                        buffer.narrow(0, offset, source.nbytes).copy_(source.view(-1).view(torch.uint8))
            finally:
                done = self._new_event()
                done.record(self._stream)
                done.synchronize()

    def _send_pieces(self, sources: list[Tensor], offsets: list[int], buffer: Tensor) -> None:
        spans = [(source.data_ptr(), offset, source.nbytes) for source, offset in zip(sources, offsets, strict=True)]
        pieces = [
            self._packers.submit(self._send_piece, spans, start, buffer) for start in range(0, len(buffer), PIECE_BYTES)
        ]
        wait(pieces)
        for piece in pieces:
            piece.result()

    @torch.inference_mode()
    def _send_piece(self, spans: list[tuple[int, int, int]], start: int, buffer: Tensor) -> None:
        """Each span is a source's address, its offset in the buffer, and its size."""
        end = min(start + PIECE_BYTES, len(buffer))
        piece, copied = self._pieces.get()
        try:
            if piece is None:
                piece = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=buffer.is_cuda)
            copied.synchronize()
            for address, offset, size in spans:
                low = max(start, offset)
                high = min(end, offset + size)
                if low < high:
                    ctypes.memmove(piece.data_ptr() + low - start, address + low - offset, high - low)
            with self._backend.stream(self._stream):
                buffer[start:end].copy_(piece[: end - start], non_blocking=True)
            copied.record(self._stream)
        finally:
            self._pieces.put((piece, copied))
