"""Copies from RAM or a mapped file to a GPU, ahead of the work that needs them.

A thread packs tensors into pinned pieces with all cores, while the card fetches the last piece on a stream of its own.
A direct copy from a mapped file would use one core, and a model's thousands of small tensors a transfer each.
"""

import functools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

import torch
from torch import Tensor

# torch reuses a pinned piece once its copy is done, so pinned RAM stays at a few pieces.
PIECE_BYTES = 32 << 20
BATCH_BYTES = 96 << 20
BATCHES_AHEAD = 2
ALIGNMENT = 256

Group = Sequence[Tensor]
Sent = tuple[Tensor, list[int], torch.cuda.Event]
"""The bytes on the device, where each tensor starts in them, and the end of their copy."""


def upload_ahead(groups: Sequence[Group], device: torch.device, pinned: bool) -> Generator[list[Tensor], None, None]:
    """Each group on the device, ready for the current stream. Copy what you keep: the tensors share a buffer."""
    if device.type != "cuda" or not pinned:
        yield from ([tensor.to(device) for tensor in group] for group in groups)
        return
    pending: deque[tuple[list[Group], Future[Sent]]] = deque()
    with ThreadPoolExecutor(1, thread_name_prefix="wansprint-upload") as copier:
        for batch in _batches(groups):
            tensors = [tensor for group in batch for tensor in group if _is_packable(tensor)]
            pending.append((batch, copier.submit(_send, tensors, device)))
            if len(pending) > BATCHES_AHEAD:
                yield from _receive(*pending.popleft())
        while pending:
            yield from _receive(*pending.popleft())


def _is_packable(tensor: Tensor) -> bool:
    """A tensor subclass, or a tensor that is on a card already, moves itself."""
    return tensor.is_cpu and type(tensor) is Tensor and tensor.numel() > 0


def _batches(groups: Sequence[Group]) -> Iterator[list[Group]]:
    batch, size = [], 0
    for group in groups:
        batch.append(group)
        size += sum(tensor.nbytes for tensor in group if _is_packable(tensor))
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each card, since freed memory is kept by stream."""
    return torch.cuda.Stream(device)


@torch.inference_mode()
def _send(tensors: list[Tensor], device: torch.device) -> Sent:
    sources = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    *offsets, total = accumulate((-(-len(source) // ALIGNMENT) * ALIGNMENT for source in sources), initial=0)
    stream = _copy_stream(device)
    with torch.cuda.stream(stream):
        buffer = torch.empty(total, dtype=torch.uint8, device=device)
        for start in range(0, total, PIECE_BYTES):
            end = min(start + PIECE_BYTES, total)
            piece = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)[: end - start]
            for source, offset in zip(sources, offsets, strict=True):
                low, high = max(start, offset), min(end, offset + source.numel())
                if low < high:
                    piece[low - start : high - start].copy_(source[low - offset : high - offset])
            buffer[start:end].copy_(piece, non_blocking=True)
        return buffer, offsets, stream.record_event()


def _receive(batch: list[Group], sending: Future[Sent]) -> Iterator[list[Tensor]]:
    buffer, offsets, copied = sending.result()
    copied.synchronize()
    buffer.record_stream(torch.cuda.current_stream(buffer.device))
    starts = iter(offsets)

    def unpack(tensor: Tensor) -> Tensor:
        if not _is_packable(tensor):
            return tensor.to(buffer.device)
        return buffer.narrow(0, next(starts), tensor.nbytes).view(tensor.dtype).view(tensor.shape)

    for group in batch:
        yield [unpack(tensor) for tensor in group]
