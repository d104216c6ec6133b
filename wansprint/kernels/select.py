"""Autotunes kernels: probes each candidate for correctness, times those that pass, and caches the outcome.

Kernels differ in their last bits, so a different winner after a restart would change a seed's video. Timings are
therefore stored in the cache folder. Transient failures and noisy timings are kept for one run only.
"""

import functools
import json
import math
import os
import statistics
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import torch

from ..util import cache
from ..util.devices import device_name
from ..util.errors import WanSprintError, first_line, is_transient
from ..util.libraries import installed_versions
from ..util.versions import version_of

Run = Callable[[], object]
Samples = Mapping[str, Sequence[float]]

# These failures are permanent. Any other may come from the current state of the GPU or the disk.
PERMANENT_ERRORS = (ImportError, WanSprintError, NotImplementedError, TypeError, AttributeError, ValueError)
# A later candidate must win by this factor: in its own time if it is equally accurate, else in a whole block's time.
CLEAR_WIN = 1.05
ATTENTION_COST = 1.5  # The fastest attention kernels take this much longer per FLOP than a matmul.
HARMLESS = 1.2  # Noisy timings are stored only if the winner is surely within this factor of every other candidate.
WARM_UP_SECONDS = 0.2
MAX_SECONDS = 2.0
ROUNDS = 7
MIN_ROUNDS = 3  # A GPU that is too slow for ROUNDS within MAX_SECONDS still runs this many.
POLL_SECONDS = 0.1
HEAD_START_CYCLES = 4_000_000  # This is about 2 ms for each candidate.
LIBRARIES = ("triton", "triton-windows", "xformers", "flash-attn", "flash-attn-3", "sageattention", "comfy-kitchen")


class BlockWork(NamedTuple):
    """Counts the FLOPs of one transformer block, by default for a video of 832×480×81."""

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
        """Estimates the share of the block's time that matmuls take. Attention takes the rest."""
        return self.in_matmuls / (self.in_matmuls + ATTENTION_COST * self.in_attention)


WAN_14B = BlockWork(5120, 13_824)


@dataclass(frozen=True)
class ProbeResult:
    error: float = math.nan  # This is the relative error against the reference.
    failure: str | None = None  # This says why the kernel cannot be used, and is None if it can.
    ran: bool = False
    absent: bool = False  # The kernel failed only because its package is not installed.


class KernelSelector:
    def __init__(self) -> None:
        self._probes: dict[Hashable, ProbeResult] = {}
        self._timings: dict[Hashable, dict[str, float]] = {}
        self.used_timings: dict[str, dict[str, float]] = {}
        """The timings that this process goes by, under keys that any process on this kind of card understands."""
        self._adopted: dict[str, Mapping[str, float]] = {}
        self._transient: set[Hashable] = set()
        self._builds: dict[Hashable, Future[None]] = {}
        self._threads = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="wansprint-build")

    def probe(self, key: Hashable, device: torch.device, error_of: Callable[[], float], limit: float) -> ProbeResult:
        """Checks once per key that `error_of()` is below `limit`. Running out of memory is no verdict, and raises."""
        if key not in self._probes:
            try:
                with _without_side_effects(device):
                    error = error_of()
            except torch.OutOfMemoryError:
                raise
            except ModuleNotFoundError as missing:
                self._probes[key] = ProbeResult(failure=f"{missing.name} is not installed", absent=True)
            except Exception as failure:  # A library that does not fit this machine may raise anything.
                cause = _root_cause(failure)
                self._probes[key] = ProbeResult(failure=first_line(cause).rstrip(".:"))
                if not isinstance(cause, PERMANENT_ERRORS) or is_transient(str(cause)):
                    self._transient.add(key)
            else:
                wrong = None if error < limit else f"it gives wrong numbers (relative error {error:.2g})"
                self._probes[key] = ProbeResult(error, wrong, ran=True)
        return self._probes[key]

    def start_building(self, probes: Mapping[Any, Run]) -> None:
        """Runs the new probes in the background only to compile their kernels, since Triton takes seconds for each."""
        for key, run in probes.items():
            if key not in self._probes and key not in self._builds:
                self._builds[key] = self._threads.submit(_quietly, run)

    def build_ahead(self, probes: Mapping[Any, Run], check_cancel: Run) -> None:
        """Builds the probes' kernels in parallel, and waits for that. After a cancel the builds go on."""
        self.start_building(probes)
        self.wait_for(probes, check_cancel)

    def wait_for(self, keys: Iterable[Hashable], check_cancel: Run = lambda: None) -> None:
        builds = [self._builds[key] for key in keys if key in self._builds]
        while wait(builds, POLL_SECONDS).not_done:
            check_cancel()

    def passed_before(self, device: torch.device) -> set[str]:
        """Returns what `record_passes` has stored for this kind of card, these libraries and these kernels."""
        with suppress(OSError):
            return set(_passes_path(device).read_text(encoding="utf-8", errors="replace").splitlines())
        return set()

    def record_passes(self, device: torch.device, names: Iterable[str]) -> None:
        _write(_passes_path(device), "\n".join(sorted(names)))

    def timings(
        self,
        task: Hashable,
        names: Sequence[str],
        device: torch.device,
        make_runs: Callable[[], Mapping[str, Run]],
        check_cancel: Run = lambda: None,
    ) -> dict[str, float]:
        """Returns each candidate's seconds, or infinity if it fails. `task` must cover all `make_runs` depends on."""
        key = (task, tuple(names), device)
        if key in self._timings:
            return self._timings[key]
        shared_key = cache.key_of((task, tuple(names), _machine(device)))
        path = cache.cache_folder() / f"timing-{shared_key}.txt"
        adopted = self._adopted.get(shared_key, {})
        is_adopted = all(adopted.get(name, 0) > 0 for name in names)
        seconds = {name: adopted[name] for name in names} if is_adopted else _read_timings(path, names)
        if seconds is None:
            self.wait_for(list(self._builds), check_cancel)  # A build holds the GIL, which would show in the times.
            with _without_side_effects(device):
                runs = make_runs()
                working = [name for name in names if _warms_up(runs[name], check_cancel)]
                if len(working) < len(names):
                    others = self.timings(task, working, device, lambda: runs, check_cancel) if working else {}
                    seconds = {name: others.get(name, math.inf) for name in names}
                    is_reliable = False
                else:
                    seconds, is_reliable = _benchmark({name: runs[name] for name in names}, device, check_cancel)
            if is_reliable:
                _write(path, json.dumps(seconds))
            else:
                self._transient.add(key)
        self._timings[key] = self.used_timings[shared_key] = seconds
        return seconds

    def adopt(self, timings: Mapping[str, Mapping[str, float]]) -> None:
        """Goes by another process's `used_timings` from now on, and so chooses the kernels that it chose."""
        self._adopted |= timings
        self._timings.clear()
        self.used_timings |= {key: dict(seconds) for key, seconds in timings.items()}

    def begin_run(self) -> None:
        """Forgets transient failures and noisy timings, so that they are measured again."""
        while self._transient:
            key = self._transient.pop()
            self._probes.pop(key, None)
            self._timings.pop(key, None)

    def reset(self) -> int:
        """Forgets everything, also on disk. Returns the number of stored timings that it removed."""
        self._probes.clear()
        self._timings.clear()
        self._adopted.clear()
        return len(cache.clear(cache.TIMING))


selector = KernelSelector()


def fastest(seconds: Mapping[str, float]) -> str:
    """Returns the first candidate that no other one beats by more than CLEAR_WIN."""
    return next(name for name in seconds if seconds[name] <= CLEAR_WIN * min(seconds.values()))


def best_for_block(
    seconds: Mapping[str, float], accuracy_classes: Mapping[str, Hashable], share: float, win: float = CLEAR_WIN
) -> str:
    """Chooses among candidates, most accurate first, that take `share` of a block's time. See CLEAR_WIN."""
    limit = min(seconds.values()) * (1 + (win - 1) / share)
    close = {name: each for name, each in seconds.items() if each <= limit}
    best_class = accuracy_classes[next(iter(close))]
    return fastest({name: each for name, each in close.items() if accuracy_classes[name] == best_class})


def timings_text(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {1000 * s:.1f} ms" if s < math.inf else f"{name} failed" for name, s in seconds.items())


def _benchmark(runs: Mapping[str, Run], device: torch.device, check_cancel: Run) -> tuple[dict[str, float], bool]:
    """Returns median seconds, and whether they are reliable. Candidates alternate, so clock drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    warm_at = monotonic() + WARM_UP_SECONDS
    rounds = 0
    while rounds < MIN_ROUNDS or (
        monotonic() < warm_at + MAX_SECONDS and (rounds < ROUNDS or not _have_separated(samples))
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
    """Times each candidate with CUDA events. The GPU first sleeps, so that the CPU runs ahead as it does in a step."""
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


def _confidence_interval(times: Sequence[float]) -> tuple[float, float]:
    """Returns the median's 95% confidence interval, from order statistics."""
    outside = max(0, int(len(times) / 2 - math.sqrt(len(times))))
    ordered = sorted(times)
    return ordered[outside], ordered[-1 - outside]


def _have_separated(samples: Samples) -> bool:
    """Tells whether the winner at its slowest still wins against the others at their fastest."""
    winner = fastest(_medians(samples))
    bounds = {name: _confidence_interval(times) for name, times in samples.items()}
    return fastest({name: high if name == winner else low for name, (low, high) in bounds.items()}) == winner


def _worst_loss(samples: Samples) -> float:
    winner = fastest(_medians(samples))
    others = (_confidence_interval(times)[0] for name, times in samples.items() if name != winner)
    return _confidence_interval(samples[winner])[1] / min(others, default=math.inf)


def _warms_up(run: Run, check_cancel: Run) -> bool:
    """Makes the first call, which compiles or plans. A kernel that passed its probe may still fail at this size."""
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


def _quietly(run: Run) -> None:
    with suppress(Exception):  # The probe itself meets the failure again, and reports it.
        run()


def _passes_path(device: torch.device) -> Path:
    return cache.cache_folder() / f"timing-{cache.key_of(('passes', _machine(device), version_of('torchao')))}.txt"


def _write(path: Path, text: str) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


@functools.cache
def kernel_sources() -> str:
    """Returns a digest of this package's source files, for use in cache keys."""
    return cache.key_of([path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))])


def _machine(device: torch.device) -> tuple[object, ...]:
    return device_name(device), torch.__version__, installed_versions(LIBRARIES), kernel_sources()


@contextmanager
def _without_side_effects(device: torch.device) -> Iterator[None]:
    """Undoes a kernel's draws from the global random generators, and silences its warnings."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _root_cause(error: BaseException) -> BaseException:
    """Returns the innermost error. Triton wraps an error once for each function that it was compiling."""
    return _root_cause(error.__cause__) if error.__cause__ else error
