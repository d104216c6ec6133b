"""Chooses the backend for a mode: probes each one on this device, autotunes among those that pass, and says why."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..kernels.sdpa import on_kernels
from ..kernels.select import WAN_14B, BlockWork, ProbeResult, best_for_block, fastest, selector, timings_text
from ..util.codes import Code
from ..util.errors import WanSprintError
from .backends import BACKENDS, SDPA, XFORMERS, Attention, AttentionSpec, Backend, Kind
from .context import AttentionContext
from .guard import DENSE_TOLERANCE, Guard, GuardStats
from .probes import probe, probe_all, probe_sparse, triton_probes
from .sparse import SparseAttention

MODES = {
    "auto": (Kind.EXACT, Kind.EIGHT_BIT),
    "exact": (Kind.EXACT,),
    "8bit": (Kind.EIGHT_BIT,),
    "sparse": (Kind.SPARSE,),
}
SPARSE_TOLERANCE = 0.1
MIN_TOKENS = 4096  # Below this length, quantizing and checking cost more than 8-bit attention saves.
EXACT_IF_SHORT = f"Exact below {MIN_TOKENS} tokens, where that is faster."
ROUNDING_SHARE = 0.8  # In sparse attention, the kernel's quantization error may use up this share of the tolerance.
TIMED_HEADS, TIMED_TOKENS = 16, 16_381  # This shape keeps a large GPU busy for milliseconds.


@dataclass(frozen=True)
class AttentionPlan:
    """Holds what the user asked for: a mode, and the relative error that each head may have."""

    mode: str
    tolerance: float
    or_auto: bool = False  # If set, `auto` takes over where our sparse attention cannot run.

    @staticmethod
    def of(mode: str, tolerance: float = 0.0) -> "AttentionPlan":
        """Validates the user's settings. A tolerance of 0 selects the mode's default."""
        if mode not in MODES:
            raise WanSprintError(f"mode is one of {', '.join(MODES)}, not {mode!r}.")
        if not 0 <= tolerance <= 1:
            raise WanSprintError(f"tolerance is a relative error from 0 to 1, not {tolerance}.")
        return AttentionPlan(mode, tolerance or (SPARSE_TOLERANCE if mode == "sparse" else DENSE_TOLERANCE))


@dataclass(frozen=True)
class AttentionChoice:
    """Holds the chosen backend, the guarded function that runs it, and the status text that explains the choice."""

    backend: Backend
    attend: Attention
    text: str
    reasons: tuple[str, ...] = ()
    fell_back: Code | None = None  # This is set if `auto` found no working 8-bit kernel, or replaced sparse attention.
    verdict: str = ""  # This says whether the kernel that the user selected in the host runs, and why.


def choose_attention(
    plan: AttentionPlan,
    spec: AttentionSpec,
    stats: GuardStats,
    xformers: bool = True,
    check_cancel: Callable[[], None] = lambda: None,
    candidate: Backend | None = None,
    work: BlockWork = WAN_14B,
) -> AttentionChoice:
    """Returns guarded attention for the plan. `candidate` is a kernel that the user selected in the host."""
    if plan.mode != "sparse":
        return _choose_backend(plan, spec, stats, xformers, check_cancel, candidate, work)
    try:
        choice = _choose_own_sparse(plan, spec, stats, check_cancel, work)
    except WanSprintError as error:
        cause = f"WanSprint's sparse attention cannot run: {error}"
    else:
        verdict = f"{choice.backend.name} runs in its place: the mode is sparse." if candidate else ""
        return replace(choice, verdict=verdict)
    if plan.or_auto:
        choice = _choose_backend(AttentionPlan.of("auto"), spec, stats, xformers, check_cancel, candidate, work)
        text = f"{cause}. So this is the same as balanced. {choice.text}"
        return replace(choice, text=text, fell_back=Code.NO_SPARSE_ATTENTION)
    try:
        choice = _choose_backend(plan, spec, stats, xformers, check_cancel, candidate, work)
    except WanSprintError as error:
        raise WanSprintError(f"{cause}. Without it, {error}") from None
    return replace(choice, reasons=(f"{cause}.", *choice.reasons))


def start_building(plan: AttentionPlan, spec: AttentionSpec) -> None:
    """Builds in the background the kernels that `choose_attention` will probe."""
    if spec.device.type == "cuda" and plan.mode != "exact":
        selector.start_building(triton_probes([row for row in BACKENDS if row.runs_on(spec.device)], spec))


def _choose_own_sparse(
    plan: AttentionPlan, spec: AttentionSpec, stats: GuardStats, check_cancel: Callable[[], None], work: BlockWork
) -> AttentionChoice:
    """Sets up sparse attention on the fastest dense kernel that leaves some of the tolerance for skipping."""
    rows = [row for row in BACKENDS if row.block_rows and row.runs_on(spec.device)]
    results = probe_all(rows if spec.device.type in ("cuda", "cpu") else [], spec, check_cancel)
    failures = [result.failure for result in results.values() if result.failure]
    working = [row for row, result in results.items() if result.failure is None]
    while working:
        best, reasons = _autotune(working, results, ROUNDING_SHARE * plan.tolerance, spec, check_cancel, work)
        sparse = SparseAttention(best, guarded(best, spec, plan.tolerance, stats), results[best].error)
        failure = probe_sparse(best, sparse.guard, spec, check_cancel).failure
        if failure:
            failures.insert(0, failure)
            working.remove(best)
            continue
        text = f"Self-attention: sparse, on {best.name}."
        backend = replace(best, kind=Kind.SPARSE)
        if spec.device.type != "cuda":
            return AttentionChoice(backend, sparse, text, (*reasons, "On a CPU it is slower than exact attention."))
        attend = partial(_exact_if_short, sparse.guard, sparse)
        return AttentionChoice(backend, attend, text, (*reasons, EXACT_IF_SHORT))
    raise WanSprintError(failures[0] if failures else f"it has no kernel for {spec.device}")


def _autotune(
    working: Sequence[Backend],
    results: Mapping[Backend, ProbeResult],
    tolerance: float,
    spec: AttentionSpec,
    check_cancel: Callable[[], None],
    work: BlockWork,
) -> tuple[Backend, tuple[str, ...]]:
    """Returns the fastest backend within the tolerance, or else the most accurate one, and the reasons."""
    candidates = [row for row in working if row.kind is Kind.EXACT or results[row].error <= tolerance]
    best = candidates[0] if candidates else min(working, key=lambda row: results[row].error)
    if len(candidates) < 2 or spec.device.type != "cuda":
        return best, tuple(_rejections(results, candidates))
    seconds = timings(candidates, spec, check_cancel)
    winner = best_for_block(seconds, {row.name: row.accuracy_class for row in candidates}, 1 - work.matmul_share)
    reasons = f"Timed here: {timings_text(seconds)}.", *_rejections(results, candidates)
    return next(row for row in candidates if row.name == winner), reasons


def _choose_backend(
    plan: AttentionPlan,
    spec: AttentionSpec,
    stats: GuardStats,
    xformers: bool,
    check_cancel: Callable[[], None],
    selected: Backend | None,
    work: BlockWork,
) -> AttentionChoice:
    # Without a GPU, 8-bit attention is only emulated, which is slow.
    kinds = (Kind.EXACT,) if plan.mode == "auto" and spec.device.type != "cuda" else MODES[plan.mode]
    left_out = [] if xformers else [XFORMERS]
    if _sdpa_backends(spec):  # SDPA's default kernel is then one of those that are listed by name.
        left_out.append(SDPA)
    rows = [row for row in [*BACKENDS, selected] if row and row.kind in kinds and row not in left_out]
    results = probe_all([row for row in rows if row.runs_on(spec.device)], spec, check_cancel)
    working = [row for row, result in results.items() if result.failure is None]
    if not working:
        causes = " ".join(f"{row.name}: {result.failure}." for row, result in results.items())
        raise WanSprintError(f"{plan.mode} attention cannot run on {spec.device}. {causes} Or choose another mode.")

    best, reasons = _autotune(working, results, plan.tolerance, spec, check_cancel, work)
    if kinds != MODES[plan.mode]:
        reasons = f"8-bit attention is no faster on {spec.device}.", *reasons

    text = f"Self-attention: {best.kind.value}, on {best.name}."
    guard = guarded(best, spec, plan.tolerance, stats)
    verdict = _verdict(selected, best, results, plan, spec) if selected else ""
    if plan.mode != "auto" or best.kind is Kind.EXACT:
        has_8_bits = any(row.kind is not Kind.EXACT and results[row].error <= plan.tolerance for row in working)
        fell_back = Code.NO_8BIT_ATTENTION if kinds == MODES["auto"] and not has_8_bits else None
        return AttentionChoice(best, guard, text, reasons, fell_back, verdict)
    attend = partial(_exact_if_short, guard, guard)
    return AttentionChoice(best, attend, text, (*reasons, EXACT_IF_SHORT), verdict=verdict)


def _verdict(
    selected: Backend, best: Backend, results: Mapping[Backend, ProbeResult], plan: AttentionPlan, spec: AttentionSpec
) -> str:
    """Explains why the kernel that the user selected in the host runs, or why another one does."""
    if selected is best:
        return "It is the fastest here, and runs under the guard."
    if selected.kind not in MODES[plan.mode]:
        cause = f"it is {selected.kind.value}, and the mode is {plan.mode}"
    elif selected in results and results[selected].failure:
        cause = str(results[selected].failure)
    elif spec.device.type != "cuda":
        cause = f"kernels are not timed on {spec.device}"
    else:
        is_beyond = selected.kind is not Kind.EXACT and results[selected].error > plan.tolerance
        cause = "it is beyond the tolerance" if is_beyond else "it is no faster here"
    return f"{best.name} runs in its place: {cause}."


def guarded(backend: Backend, spec: AttentionSpec, tolerance: float, stats: GuardStats) -> Guard:
    """Wraps a backend in a guard. Its reference is always another kernel, since none can check itself."""
    others = [kernel for kernel in fastest_kernels(spec) if kernel != backend.kernel]
    # Flash comes first because it splits the keys across the GPU, which suits the sample's few queries.
    reference = on_kernels(sorted(others, key=lambda kernel: kernel != "flash"))
    return Guard(backend, reference, on_kernels(others), tolerance, stats, backend.kind is not Kind.EXACT)


def working_kernels(spec: AttentionSpec) -> tuple[str, ...]:
    """Returns the names of SDPA's working kernels in a fixed order, so that they can be part of a cache key."""
    return tuple(row.kernel for row in _sdpa_backends(spec) if row.kernel)


def fastest_kernels(spec: AttentionSpec) -> tuple[str, ...]:
    """Returns the names of SDPA's working kernels, with the fastest one first."""
    rows = _sdpa_backends(spec)
    best = fastest(timings(rows, spec)) if len(rows) > 1 else None
    return tuple(row.kernel for row in sorted(rows, key=lambda row: row.name != best) if row.kernel)


def heads_within(limit: float, spec: AttentionSpec, tokens: int, most: int) -> int:
    """Returns how many heads exact attention computes in `limit` seconds, as a divisor of `most` and at least 1."""
    rows = _sdpa_backends(spec)
    seconds = min(timings(rows, spec).values()) if rows else math.inf
    if seconds == math.inf:
        return most
    one_head = seconds / TIMED_HEADS * (tokens / TIMED_TOKENS) ** 2
    return max((size for size in range(1, most + 1) if most % size == 0 and size * one_head <= limit), default=1)


def _sdpa_backends(spec: AttentionSpec) -> list[Backend]:
    return [row for row in BACKENDS if row.kernel and probe(row, spec).failure is None]


def _rejections(results: Mapping[Backend, ProbeResult], candidates: Sequence[Backend]) -> Iterator[str]:
    for row, result in results.items():
        if result.failure is None and row not in candidates:
            yield f"{row.name} is beyond the tolerance: its error is {result.error:.3f}."
        # A missing optional library is not worth a message, but missing Triton is.
        elif result.failure is not None and (not result.absent or result.failure.startswith("triton")):
            yield f"Not {row.name}: {result.failure}."


def _exact_if_short(
    guard: Guard, attend: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext
) -> Tensor:
    if len(q) >= MIN_TOKENS:
        return attend(q, k, v, heads, context)
    guard.stats.short_calls += 1
    return guard.fallback(q, k, v, heads, **context.lse_argument(heads))


def timings(
    backends: Sequence[Backend], spec: AttentionSpec, check_cancel: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Returns each backend's seconds per call on a CUDA device, by name. All must have passed their probe."""

    def runs() -> dict[str, Callable[[], Tensor]]:
        generator = torch.Generator(spec.device).manual_seed(0)
        shape = (3, TIMED_TOKENS, TIMED_HEADS * spec.head_size)
        q, k, v = torch.randn(shape, generator=generator, device=spec.device, dtype=spec.dtype)
        return {backend.name: partial(backend, q, k, v, TIMED_HEADS, AttentionContext()) for backend in backends}

    variants = [backend.variant for backend in backends if backend.variant]
    task = ("attention", spec.dtype, spec.head_size, TIMED_HEADS, TIMED_TOKENS, *variants)
    return selector.timings(task, [backend.name for backend in backends], spec.device, runs, check_cancel)
