"""Walks the grid, and writes each result as it comes."""

import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...kernels.sdpa import preferring
from ...util.cache import key_of
from ...util.errors import first_line
from ..green import Partition, sm_count, why_no_partitions
from ..node import run_node
from ..program import AS_GIVEN, Program
from .grid import Grid
from .inputs import bytes_needed, check_room, inputs_of
from .operations import Operation, operations_of
from .results import FORMAT, VERSION, Profile, open_run, write_profile
from .stopwatch import timed
from .summary import Row, summarize, tokens_text

NO_ROOM = "does not fit: out of memory"

Call = Callable[[], Any]
Streams = Mapping[int | None, torch.cuda.Stream | None]
"""The streams by the SM count that was granted. The whole device has no stream of its own."""


@dataclass(frozen=True)
class Whole:
    """Something that is timed in one piece, on the whole device."""

    name: str
    prepare: Callable[[int], Call]
    """Makes the inputs for a token count."""
    calls_a_step: int | None = None


@dataclass(frozen=True)
class Subject:
    programs: Sequence[Program]
    wholes: Sequence[Whole] = ()
    about: Mapping[str, Any] = field(default_factory=dict)
    """What the file records of the subject. A run resumes only if this is the same."""
    notes: Sequence[str] = ()
    kernels: Sequence[str] = ()
    """SDPA's kernels for the nodes, the preferred one first."""
    make_room: Callable[[int], object] | None = None
    """It is asked for some bytes of VRAM where a node would not fit."""
    cancels: tuple[type[BaseException], ...] = ()
    """These end the run, as KeyboardInterrupt does, and a later one resumes it. Any other error fails one cell."""


class Profiler:
    """Times a subject. `on_progress` gets a fraction and a text, and cancels by raising one of its `cancels`."""

    def __init__(
        self, subject: Subject, grid: Grid, root: Path, on_progress: Callable[[float, str], None] = lambda *_: None
    ) -> None:
        self.subject = subject
        self.grid = grid
        self.on_progress = on_progress
        self.device = subject.programs[0].device
        self.operations = operations_of(subject.programs)
        varies = any(program.tokens for program in subject.programs)
        self.token_counts = (grid.token_counts if varies else ()) or (AS_GIVEN,)
        fixed = {
            "format": FORMAT,
            "version": VERSION,
            "device": {"name": _device_name(self.device), "sms": sm_count(self.device), "torch": torch.__version__},
            "about": dict(subject.about),
            "grid": {**asdict(grid), "token_counts": self.token_counts},
            "operations": [operation.describe() for operation in self.operations],
        }
        shapes = [operation.shapes for operation in self.operations]
        self.folder, earlier = open_run(root, key_of((fixed, shapes, why_no_partitions(self.device)))[:8])
        # A cell that failed is tried again, since there may be more memory now.
        kept = {key: [row for row in (earlier or {}).get(key, ()) if "median_ms" in row] for key in ("cells", "wholes")}
        self.profile: Profile = {**fixed, "complete": False, "notes": list(subject.notes), "partitions": [], **kept}
        self.profile |= {"no_partitions": None, "resumed": len(kept["cells"]) + len(kept["wholes"])}

    def run(self) -> Profile:
        cuda = [self.device] if self.device.type == "cuda" else []
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng(cuda))
            stack.enter_context(torch.cuda.device(self.device) if cuda else nullcontext())
            streams = stack.enter_context(self._streams())
            # The wholes come first, since making room for a node may unload the model.
            kinds: list[Sequence[Whole | Operation]] = [self.subject.wholes, self.operations]
            order = [(item, tokens) for items in kinds for tokens in self.token_counts for item in items]
            for done, (item, tokens) in enumerate(order):
                check = partial(
                    self.on_progress, done / len(order), f"{item.name}, {tokens_text(self.profile, tokens)}"
                )
                check()
                if isinstance(item, Whole):
                    self._time_whole(item, tokens, check)
                else:
                    with preferring(self.subject.kernels):
                        self._time_operation(item, tokens, streams, check)
                self._write()
        self.profile["complete"] = True
        self._write()
        return self.profile

    @contextmanager
    def _streams(self) -> Iterator[Streams]:
        total = sm_count(self.device)
        reason = why_no_partitions(self.device)
        asked: Sequence[int | None] = self.grid.sm_counts or [total]
        if reason:
            whole = "the CPU" if self.device.type == "cpu" else "the whole device"
            self.profile["no_partitions"] = f"Profiled on {whole}, with no SM partitions: {reason}."
            asked = [total]
        with ExitStack() as stack:
            streams: dict[int | None, torch.cuda.Stream | None] = {}
            for count in asked:
                granted = total
                stream = None
                if count is not None and count != total:
                    partition = stack.enter_context(closing(Partition(self.device, [count])))
                    [granted] = partition.granted
                    [stream] = partition.streams
                streams[granted] = None if granted == total else stream
                self.profile["partitions"].append({"asked": count, "granted": granted})
            yield streams

    def _time_whole(self, whole: Whole, tokens: int, check: Call) -> None:
        if any((row["name"], row["tokens"]) == (whole.name, tokens) for row in self.profile["wholes"]):
            return

        def measure() -> Row:
            call = whole.prepare(tokens)
            call()
            # It stands for a whole step, so it gets the time of several cells.
            row = timed(call, self.grid, self.device, check, budgets=10)
            return row | ({"step_s": row["median_ms"] * whole.calls_a_step / 1000} if whole.calls_a_step else {})

        self.profile["wholes"].append({"name": whole.name, "tokens": tokens, **self._or_failure(measure)})

    def _time_operation(self, operation: Operation, tokens: int, streams: Streams, check: Call) -> None:
        cells = self.profile["cells"]
        program = operation.program
        node = operation.node
        done = {cell["sms"] for cell in cells if (cell["name"], cell["tokens"]) == (operation.name, tokens)}
        wanted = [sms for sms in streams if sms not in done]
        if not wanted:
            return
        values: dict[torch.fx.Node, Any] = {}
        call = partial(run_node, program.module, node, values.__getitem__)

        def prepare() -> Row:
            check_room(bytes_needed(program, node, tokens), self.device, self.subject.make_room)
            values.update(inputs_of(program, node, tokens))
            return operation.work(call, values)

        def measure(stream: torch.cuda.Stream | None) -> Row:
            if stream is None:
                return timed(call, self.grid, self.device, check)
            torch.cuda.synchronize()
            try:
                with torch.cuda.stream(stream):
                    call()  # a stream has its own memory, which is slow to get the first time
                    return timed(call, self.grid, self.device, check)
            finally:
                stream.synchronize()

        work = self._or_failure(prepare)
        for sms in wanted:
            times = {} if "failure" in work else self._or_failure(partial(measure, streams[sms]))
            cells.append({"name": operation.name, "tokens": tokens, "sms": sms, **work, **times})

    def _or_failure(self, measure: Callable[[], Row], retry: bool = True) -> Row:
        try:
            return measure()
        except self.subject.cancels:
            raise
        except Exception as error:  # a node may raise anything
            failure = NO_ROOM if isinstance(error, torch.OutOfMemoryError) else first_line(error)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        if failure == NO_ROOM and retry and self.subject.make_room:
            self.subject.make_room(sys.maxsize)
            return self._or_failure(measure, retry=False)
        return {"failure": failure}

    def _write(self) -> None:
        summarize(self.profile)
        write_profile(self.folder, self.profile)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)
