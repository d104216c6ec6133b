"""Chooses among kernels: probes each for the right numbers, times the rivals, and remembers the outcome.

Kernels differ in their last bits, so a timing that came out otherwise after a restart would change a seed's video.
Timings are therefore kept in the cache folder. What may be of the moment is provisional, and lasts for one run.
"""

import functools
import json
import math
import os
import statistics
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch

from ..util import cache
from ..util.errors import WanSprintError, first_line, may_pass
from ..util.libraries import installed_versions

Run = Callable[[], object]
Samples = Mapping[str, Sequence[float]]

# A kernel's failure of any other kind may come from the state of the card or the disk.
LASTING_ERRORS = (ImportError, WanSprintError, NotImplementedError, TypeError, AttributeError, ValueError)
# A later rival must win by this factor: in its own time if it is as accurate, else in that of a whole block.
CLEAR_WIN = 1.05
# The fastest attention kernels take this much longer than a matmul for the same arithmetic.
ATTENTION_COST = 1.5
# Where rivals do not separate, the winner is kept only if it is surely no more than this much slower than any other.
HARMLESS = 1.2
WARM_UP_SECONDS, MOST_SECONDS = 0.2, 2.0
ROUNDS, FEWEST_ROUNDS = 7, 3
"""The second is for a card that is too slow for the first within MOST_SECONDS."""
POLL_SECONDS = 0.1
# About 2 ms for each rival.
HEAD_START_CYCLES = 4_000_000
LIBRARIES = (
    *("triton", "triton-windows", "xformers", "flash-attn", "flash-attn-3"),
    *("sageattention", "comfy-kitchen", "nvidia-cudnn-frontend"),
)


class BlockWork(NamedTuple):
    """The arithmetic of one block, by default at 832×480×81."""

    width: int
    feed_forward: int
    tokens: int = 32_760

    @property
    def in_matmuls(self) -> int:
        return 2 * self.tokens * self.width * (6 * self.width + 2 * self.feed_forward)

    @property
    def in_attention(self) -> int:
        return 4 * self.tokens**2 * self.width

    @property
    def matmul_share(self) -> float:
        """Of its time. Attention has the rest."""
        return self.in_matmuls / (self.in_matmuls + ATTENTION_COST * self.in_attention)


WAN_14B = BlockWork(5120, 13_824)


@dataclass(frozen=True)
class ProbeResult:
    error: float = math.nan
    """Relative, against the reference."""
    failure: str | None = None
    """Why the kernel cannot be used. None if it can."""
    ran: bool = False
    absent: bool = False
    """The failure is only that its package is not installed."""


class KernelSelector:
    def __init__(self) -> None:
        self._probes: dict[Hashable, ProbeResult] = {}
        self._timings: dict[Hashable, dict[str, float]] = {}
        self._provisional: set[Hashable] = set()

    def probe(self, key: Hashable, device: torch.device, error_of: Callable[[], float], limit: float) -> ProbeResult:
        """`error_of` runs the kernel against its reference. Running out of memory says nothing of it, and raises."""
        if key not in self._probes:
            try:
                with _leaving_no_trace(device):
                    error = error_of()
            except torch.OutOfMemoryError:
                raise
            except ModuleNotFoundError as missing:
                self._probes[key] = ProbeResult(failure=f"{missing.name} is not installed", absent=True)
            except Exception as failure:  # a library that does not fit this machine may raise anything
                cause = _root_cause(failure)
                self._probes[key] = ProbeResult(failure=first_line(cause).rstrip(".:"))
                if not isinstance(cause, LASTING_ERRORS) or may_pass(str(cause)):
                    self._provisional.add(key)
            else:
                wrong = None if error < limit else f"it gives wrong numbers (relative error {error:.2g})"
                self._probes[key] = ProbeResult(error, wrong, ran=True)
        return self._probes[key]

    def build_ahead(self, probes: Mapping[Any, Run], check_cancel: Run) -> None:
        """Runs those whose keys are new side by side, since Triton takes seconds for each. `probe` judges later."""
        if new := [run for key, run in probes.items() if key not in self._probes]:
            threads = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="wansprint-build")
            try:
                futures = [threads.submit(run) for run in new]
                while wait(futures, POLL_SECONDS).not_done:
                    check_cancel()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

    def timings(
        self,
        task: Hashable,
        names: Sequence[str],
        device: torch.device,
        make_runs: Callable[[], Mapping[str, Run]],
        check_cancel: Run = lambda: None,
    ) -> dict[str, float]:
        """Each rival's seconds, or infinity if it failed. `task` must say all that `make_runs` depends on."""
        key = (task, tuple(names), device)
        if key not in self._timings:
            path = cache.cache_folder() / f"timing-{cache.key_of((task, tuple(names), _machine(device)))}.txt"
            if (seconds := _read_timings(path, names)) is None:
                with _leaving_no_trace(device):
                    runs = make_runs()
                    working = [name for name in names if _warms_up(runs[name], check_cancel)]
                    if len(working) < len(names):
                        others = self.timings(task, working, device, lambda: runs, check_cancel) if working else {}
                        seconds, is_sure = {name: others.get(name, math.inf) for name in names}, False
                    else:
                        seconds, is_sure = _race({name: runs[name] for name in names}, device, check_cancel)
                if is_sure:
                    _write_timings(path, seconds)
                else:
                    self._provisional.add(key)
            self._timings[key] = seconds
        return self._timings[key]

    def begin_run(self) -> None:
        """Whatever was provisional is found out again."""
        while self._provisional:
            key = self._provisional.pop()
            self._probes.pop(key, None)
            self._timings.pop(key, None)

    def reset(self) -> int:
        """Forgets all, also on disk. Gives the number of stored timings that it removed."""
        self._probes.clear()
        self._timings.clear()
        return len(cache.clear(cache.TIMING))


selector = KernelSelector()


def fastest(seconds: Mapping[str, float]) -> str:
    """The first that no other beats clearly."""
    return next(name for name in seconds if seconds[name] <= CLEAR_WIN * min(seconds.values()))


def best_for_block(
    seconds: Mapping[str, float], grades: Mapping[str, Hashable], share: float, win: float = CLEAR_WIN
) -> str:
    """Rivals come in order of accuracy, and equal grades are as accurate. They take `share` of a block's time."""
    limit = min(seconds.values()) * (1 + (win - 1) / share)
    close = {name: each for name, each in seconds.items() if each <= limit}
    return fastest({name: each for name, each in close.items() if grades[name] == grades[next(iter(close))]})


def timings_text(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {f'{1000 * s:.1f} ms' if s < math.inf else 'failed'}" for name, s in seconds.items())


def _race(runs: Mapping[str, Run], device: torch.device, check_cancel: Run) -> tuple[dict[str, float], bool]:
    """Times them in turns, so that a card whose clock drifts slows all alike. And whether the outcome is sure."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    warm_at = monotonic() + WARM_UP_SECONDS
    rounds = 0
    while rounds < FEWEST_ROUNDS or (
        monotonic() < warm_at + MOST_SECONDS and (rounds < ROUNDS or not _have_separated(samples))
    ):
        check_cancel()
        is_warm = monotonic() >= warm_at
        seconds = time_round(runs, device)
        if is_warm:
            rounds += 1
            for name in runs:
                samples[name].append(seconds[name])
    return _medians(samples), _worst_loss(samples) <= HARMLESS


def time_round(runs: Mapping[str, Run], device: torch.device) -> dict[str, float]:
    """On the card's own clock. It first waits, so that the CPU is ahead with its launches, as it is in a step."""
    stream = torch.cuda.current_stream(device)
    events = {}
    with torch.cuda.device(device):
        torch.cuda._sleep(HEAD_START_CYCLES * len(runs))
    for name, run in runs.items():
        run()
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        run()
        events[name] = start, stream.record_event(torch.cuda.Event(enable_timing=True))
    stream.synchronize()
    return {name: start.elapsed_time(end) / 1000 for name, (start, end) in events.items()}


def _medians(samples: Samples) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples.items()}


def _bounds(times: Sequence[float]) -> tuple[float, float]:
    """The median's 95% confidence interval, from the ranks alone."""
    outside = max(0, int(len(times) / 2 - math.sqrt(len(times))))
    ordered = sorted(times)
    return ordered[outside], ordered[-1 - outside]


def _have_separated(samples: Samples) -> bool:
    """The same kernel wins at its slowest against the others at their fastest."""
    winner = fastest(_medians(samples))
    return fastest({name: _bounds(times)[name == winner] for name, times in samples.items()}) == winner


def _worst_loss(samples: Samples) -> float:
    winner = fastest(_medians(samples))
    rivals = (_bounds(times)[0] for name, times in samples.items() if name != winner)
    return _bounds(samples[winner])[1] / min(rivals, default=math.inf)


def _warms_up(run: Run, check_cancel: Run) -> bool:
    """The first call compiles or plans. One that passed its probe may still fail at this size."""
    check_cancel()
    try:
        run()
    except Exception:
        return False
    return True


def _read_timings(path: Path, names: Sequence[str]) -> dict[str, float] | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        if all(0 < stored[name] < math.inf for name in names):
            return {name: stored[name] for name in names}
    return None


def _write_timings(path: Path, seconds: Mapping[str, float]) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(seconds), encoding="utf-8")


@functools.cache
def kernel_sources() -> str:
    """A digest, for a key."""
    return cache.key_of([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))])


def _machine(device: torch.device) -> tuple[object, ...]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return card, torch.__version__, installed_versions(LIBRARIES), kernel_sources()


@contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    """A kernel may draw from the global generators, and may warn of what it cannot do."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _root_cause(error: BaseException) -> BaseException:
    """Triton wraps an error once for each function that it was compiling."""
    return _root_cause(error.__cause__) if error.__cause__ else error
