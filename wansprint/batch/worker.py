"""Renders clips on one device, and encodes each on a thread while the next one samples."""

import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..doctor.privacy import redact
from ..engine.renderer import CardShare, Clip, ModelSource, Rendered
from ..engine.reporter import OnProgress
from ..kernels.select import selector
from ..util.devices import device_name
from ..util.errors import WanSprintError
from ..util.video import encode_video
from .record import Record, fingerprint

# One pass of the text encoder takes the prompts of so many of the next clips too.
CLIPS_AHEAD = 64
# By default x264's result depends on the machine's cores and vector instructions, and on what its memory held before.
ENCODING = {"threads": "8", "x264-params": "cpu-independent=1"}


class Order(NamedTuple):
    """A clip that is to be rendered."""

    line: int
    clip: Clip
    record: Record
    files: Mapping[str, str]
    """The fingerprint of each file that it needs, by its full path."""

    def check_files(self) -> None:
        for path, digest in self.files.items():
            if fingerprint(path) != digest:
                raise WanSprintError(f"{path} is missing here, or is not the file that it was when the run began.")


class Finished(NamedTuple):
    """An order's mp4, or else its error."""

    line: int
    record: Record
    video: bytes = b""
    error: Exception | None = None


class Worker:
    def __init__(
        self, source: ModelSource, place: CardShare, deliver: Callable[[Finished], None], on_progress: OnProgress
    ) -> None:
        """`deliver` is called on the worker's own thread, for one clip at a time."""
        self.renderer = source.renderer(place, on_progress)
        self._device = place.device
        self._deliver = deliver
        self._warnings = source.warnings
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="wansprint-mp4")
        self._writing: Future[None] | None = None

    def render_all(self, orders: Sequence[Order]) -> None:
        """Prepares, renders, and waits for the last mp4."""
        with self._thread:
            self.renderer.prepare(orders[0].clip, largest_of(orders))
            size = self.renderer.group_size
            for start in range(0, len(orders), size):
                upcoming = orders[start + size : start + size + CLIPS_AHEAD]
                self.render(orders[start : start + size], [order.clip for order in upcoming])
            self.wait()

    def render(self, orders: Sequence[Order], upcoming: Sequence[Clip]) -> None:
        """Returns when the card is free again. The last clip is delivered after that."""
        sound = {}
        for order in orders:
            try:
                order.check_files()
            except WanSprintError as error:
                self._write(order, Rendered(order.clip, error=error))
            else:
                sound[order.clip] = order
        for result in self.renderer.render(list(sound), upcoming):
            if result.error and self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # This raises if the error has left the card unusable.
            self._write(sound[result.clip], result)

    def wait(self) -> None:
        """Waits for the last delivery, and raises its error."""
        if self._writing:
            self._writing.result()

    def _write(self, order: Order, result: Rendered) -> None:
        record = replace(
            order.record,
            chosen={} if result.error else self._chosen(),
            timings=dict(selector.used_timings),
            seconds=round(result.seconds, 2),
            warnings=[redact(text) for text in (*self._warnings, *order.record.warnings, *result.warnings)],
        )
        self.wait()  # Otherwise a slow encoder would let videos pile up in RAM.
        self._writing = self._thread.submit(self._encode, order, record, result)

    def _encode(self, order: Order, record: Record, result: Rendered) -> None:
        file = io.BytesIO()
        try:
            if result.frames is not None:
                encode_video(result.frames, order.clip.fps, file, ENCODING, record.as_comment())
        except Exception as error:  # It fails this clip alone.
            result.error = error
        self._deliver(Finished(order.line, record, file.getvalue(), result.error))

    def _chosen(self) -> Mapping[str, Any]:
        report = self.renderer.report()
        ran = {"quantize": report.quantize, "compile": report.compile, "attention": report.attention}
        return ran | {"card": device_name(self._device), "torch": str(torch.__version__)}


def largest_of(orders: Sequence[Order]) -> Clip:
    """Returns the clip that takes the most memory."""

    def size(clip: Clip) -> int:
        return clip.size[0] * clip.size[1] * clip.frames * (1 if clip.cfg == clip.cfg_low == 1 else 2)

    return max((order.clip for order in orders), key=size)
