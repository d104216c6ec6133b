"""Renders the rows of a sheet that are not done yet, and shows how far that is."""

import math
import statistics
import threading
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from tqdm import tqdm

from ..batch.cluster import seats_in
from ..batch.dispatch import Dispatcher
from ..batch.folder import DONE, FAILED, ClipFolder
from ..batch.sheet import Sheet, read_sheet
from ..batch.worker import Finished, Order, Worker
from ..engine.renderer import CardShare, ModelSource
from ..util.devices import device_named
from ..util.errors import WanSprintError
from .clips import COLUMNS, Orders, has_decimal_commas
from .console import CommandResult, Console


class SheetProgress:
    """Stores each finished clip, and draws the one bar of the run. The renderer and the encoder each have a thread."""

    def __init__(self, folder: ClipFolder, total: int, console: Console) -> None:
        self.workers = 1
        self._folder = folder
        self._total = total
        self._console = console
        self._ended = 0
        self._seconds: list[float] = []
        self._expected_end: float | None = None
        self._lock = threading.RLock()

    def deliver(self, finished: Finished) -> None:
        with self._lock:
            self._folder.store(finished)
            self._ended += 1
            if finished.error:
                self._console.say(_failure(self._folder, finished.line))
            else:
                self._seconds.append(finished.record.seconds)
                rounds = math.ceil((self._total - self._ended) / self.workers)
                self._expected_end = time.monotonic() + rounds * statistics.fmean(self._seconds)
            self.on_progress("", 0, "")

    def on_progress(self, stage: str, done: float, detail: str) -> None:
        with self._lock:
            parts = [f"{self._ended} of {self._total} clips"]
            if self._expected_end is None:
                parts.append(f"{stage.lower()} {done:.0%}" if done else stage.lower())
            elif self._ended < self._total:
                parts.append(f"{tqdm.format_interval(max(0, self._expected_end - time.monotonic()))} left")
            self._console.progress("Rendering", self._ended / self._total, ", ".join(filter(None, parts)))


def render_sheet(args: Namespace, source: ModelSource, orders: Orders, console: Console) -> CommandResult:
    sheet = read_sheet(args.jobs, COLUMNS)
    folder = ClipFolder(args.output, args.jobs, sheet)
    lines = []
    with folder.locked():
        left = _left_to_do(args, sheet, folder, orders, console)
        earlier = folder.count(DONE)
        folder.write_results()
        if left:
            lines += _render(args, source, left, SheetProgress(folder, len(left), console), console)
    failed = [_failure(folder, line) for line, each in folder.outcomes.items() if each.outcome == FAILED]
    counts = {"rendered": folder.count(DONE) - earlier, "done_before": earlier, "failed": len(failed)}
    lines += [*failed, "Clips: {rendered} rendered, {done_before} done before, {failed} failed.".format(**counts)]
    lines.append(folder.why_no_results or f"The results are in {folder.results}.")
    data: dict[str, object] = {
        "folder": str(folder.path),
        "results": None if folder.why_no_results else str(folder.results),
        **counts,
    }
    data |= {"rows": [asdict(each) for each in folder.outcomes.values()], "notes": orders.notes}
    return CommandResult(data, "\n".join(lines), has_failed=bool(failed))


def _left_to_do(args: Namespace, sheet: Sheet, folder: ClipFolder, orders: Orders, console: Console) -> list[Order]:
    """Checks every row. Clips with the same LoRAs come together, since a change converts the weights again."""
    groups: dict[object, list[Order]] = {}
    decimal_commas = has_decimal_commas(sheet)
    for done, row in enumerate(sheet.rows, 1):
        try:
            if row.fault:
                raise WanSprintError(row.fault)
            folder.check_name(row)
            order = orders.of_row(row, args.jobs.parent, decimal_commas)
        except Exception as error:  # A library may raise anything for a row's file.
            folder.fail(row.line, error)
            console.say(_failure(folder, row.line))
        else:
            if not folder.find(row.line, order.record):
                groups.setdefault(order.clip.lora, []).append(order)
        console.progress("Checking", done / len(sheet.rows))
    return sorted((order for group in groups.values() for order in group), key=lambda order: order.clip.image is None)


def _render(
    args: Namespace, source: ModelSource, orders: Sequence[Order], progress: SheetProgress, console: Console
) -> list[str]:
    """Returns the text of what was chosen."""
    if not args.ray and (args.workers or 1) == 1:
        worker = Worker(source, CardShare(device_named(args.device)), progress.deliver, progress.on_progress)
        worker.render_all(orders)
        return [str(worker.renderer.report())]
    if args.device not in (None, "cpu", "cuda"):
        raise WanSprintError("Workers take every card, so --device is cuda or cpu. CUDA_VISIBLE_DEVICES picks cards.")
    progress.on_progress("Starting the workers", 0, "")
    with seats_in(args.ray, args.workers, args.device) as seats:
        progress.workers = len(seats)
        dispatcher = Dispatcher(source.setup, orders, progress.deliver, console.say)
        dispatcher.run(seats, args.timeout)
    return [f"On {kind.card}:\n{text}" for kind, text in dispatcher.texts.items()]


def _failure(folder: ClipFolder, line: int) -> str:
    outcome = folder.outcomes[line]
    return f"Line {line} fails{outcome.file and f' ({outcome.file!r})'}: {outcome.error}"
