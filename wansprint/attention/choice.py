"""From a mode to a backend under the guard: probes each on this device, times the rivals, and gives the reasons."""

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
from .probes import probe, probe_all, probe_sparse
from .sparse import SparseAttention

MODES = {
    "auto": (Kind.EXACT, Kind.EIGHT_BIT),
    "exact": (Kind.EXACT,),
    "8bit": (Kind.EIGHT_BIT,),
    "sparse": (Kind.SPARSE,),
}
SPARSE_TOLERANCE = 0.1
# Below this many tokens, preparing and checking cost more than `auto` would save.
SHORTEST = 4096
EXACT_IF_SHORT = f"Exact below {SHORTEST} tokens, where that is faster."
ROUNDING_SHARE = 0.8
"""The most of the tolerance that a kernel for sparse attention may take by itself."""

# Enough to fill a large card for milliseconds.
TIMED_HEADS, TIMED_TOKENS = 16, 16_381


@dataclass(frozen=True)
class AttentionPlan:
    mode: str
    tolerance: float
    """The relative error that a head may have."""
    or_auto: bool = False
    """Where our sparse attention cannot run, `auto` takes its place."""

    @staticmethod
    def of(mode: str, tolerance: float = 0.0) -> "AttentionPlan":
        """A tolerance of 0 stands for the mode's default."""
        if mode not in MODES:
            raise WanSprintError(f"mode is one of {', '.join(MODES)}, not {mode!r}.")
        if not 0 <= tolerance <= 1:
            raise WanSprintError(f"tolerance is a relative error from 0 to 1, not {tolerance}.")
        return AttentionPlan(mode, tolerance or (SPARSE_TOLERANCE if mode == "sparse" else DENSE_TOLERANCE))


@dataclass(frozen=True)
class AttentionChoice:
    backend: Backend
    attend: Attention
    text: str
    reasons: tuple[str, ...] = ()
    fell_back: Code | None = None
    """`auto` found no 8-bit kernel that works on this GPU, or took the place of sparse attention."""
    verdict: str = ""
    """What became of the host's candidate."""


def choose_attention(
    plan: AttentionPlan,
    spec: AttentionSpec,
    stats: GuardStats,
    xformers: bool = True,
    check_cancel: Callable[[], None] = lambda: None,
    candidate: Backend | None = None,
    work: BlockWork = WAN_14B,
) -> AttentionChoice:
    """`candidate` is a kernel that the user chose in the host."""
    if plan.mode != "sparse":
        return _among_backends(plan, spec, stats, xformers, check_cancel, candidate, work)
    try:
        choice = _own_sparse(plan, spec, stats, check_cancel, work)
    except WanSprintError as error:
        cause = f"WanSprint's sparse attention cannot run: {error}"
    else:
        verdict = f"{choice.backend.name} runs in its place: the mode is sparse." if candidate else ""
        return replace(choice, verdict=verdict)
    if plan.or_auto:
        choice = _among_backends(AttentionPlan.of("auto"), spec, stats, xformers, check_cancel, candidate, work)
        text = f"{cause}. So this is the same as balanced. {choice.text}"
        return replace(choice, text=text, fell_back=Code.NO_SPARSE_ATTENTION)
    try:
        choice = _among_backends(plan, spec, stats, xformers, check_cancel, candidate, work)
    except WanSprintError as error:
        raise WanSprintError(f"{cause}. Without it, {error}") from None
    return replace(choice, reasons=(f"{cause}.", *choice.reasons))


def _own_sparse(
    plan: AttentionPlan, spec: AttentionSpec, stats: GuardStats, check_cancel: Callable[[], None], work: BlockWork
) -> AttentionChoice:
    """On the kernel that is fastest as a dense one, among those that leave some of the tolerance for skipping."""
    rows = [row for row in BACKENDS if row.block_rows and row.runs_on(spec.device)]
    results = probe_all(rows if spec.device.type in ("cuda", "cpu") else [], spec, check_cancel)
    failures = [result.failure for result in results.values() if result.failure]
    working = [row for row, result in results.items() if result.failure is None]
    while working:
        best, reasons = _fastest(working, results, ROUNDING_SHARE * plan.tolerance, spec, check_cancel, work)
        sparse = SparseAttention(best, guarded(best, spec, plan.tolerance, stats), results[best].error)
        if failure := probe_sparse(best, sparse.guard, spec, check_cancel).failure:
            failures.insert(0, failure)
            working.remove(best)
            continue
        text, backend = f"Self-attention: sparse, on {best.name}.", replace(best, kind=Kind.SPARSE)
        if spec.device.type != "cuda":
            return AttentionChoice(backend, sparse, text, (*reasons, "On a CPU it is slower than exact attention."))
        attend = partial(_exact_if_short, sparse.guard, sparse)
        return AttentionChoice(backend, attend, text, (*reasons, EXACT_IF_SHORT))
    raise WanSprintError(next(iter(failures), f"it has no kernel for {spec.device}"))


def _fastest(
    working: Sequence[Backend],
    results: Mapping[Backend, ProbeResult],
    tolerance: float,
    spec: AttentionSpec,
    check_cancel: Callable[[], None],
    work: BlockWork,
) -> tuple[Backend, tuple[str, ...]]:
    """Of those within the tolerance, else the most accurate. And the reasons."""
    rivals = [row for row in working if row.kind is Kind.EXACT or results[row].error <= tolerance]
    best = rivals[0] if rivals else min(working, key=lambda row: results[row].error)
    if len(rivals) < 2 or spec.device.type != "cuda":
        return best, tuple(_passed_over(results, rivals))
    seconds = timings(rivals, spec, check_cancel)
    winner = best_for_block(seconds, {row.name: row.grade for row in rivals}, 1 - work.matmul_share)
    reasons = f"Timed here: {timings_text(seconds)}.", *_passed_over(results, rivals)
    return next(row for row in rivals if row.name == winner), reasons


def _among_backends(
    plan: AttentionPlan,
    spec: AttentionSpec,
    stats: GuardStats,
    xformers: bool,
    check_cancel: Callable[[], None],
    candidate: Backend | None,
    work: BlockWork,
) -> AttentionChoice:
    # Off a GPU, 8-bit attention is only an imitation, and slow.
    kinds = (Kind.EXACT,) if plan.mode == "auto" and spec.device.type != "cuda" else MODES[plan.mode]
    left_out = ([] if xformers else [XFORMERS]) + ([SDPA] if _sdpa_rows(spec) else [])  # the default is one of those
    rows = [row for row in [*BACKENDS, *filter(None, [candidate])] if row.kind in kinds and row not in left_out]
    results = probe_all([row for row in rows if row.runs_on(spec.device)], spec, check_cancel)
    working = [row for row, result in results.items() if result.failure is None]
    if not working:
        causes = " ".join(f"{row.name}: {result.failure}." for row, result in results.items())
        raise WanSprintError(f"{plan.mode} attention cannot run on {spec.device}. {causes} Or choose another mode.")

    best, reasons = _fastest(working, results, plan.tolerance, spec, check_cancel, work)
    if kinds != MODES[plan.mode]:
        reasons = f"8-bit attention is no faster on {spec.device}.", *reasons

    text = f"Self-attention: {best.kind.value}, on {best.name}."
    guard = guarded(best, spec, plan.tolerance, stats)
    verdict = _verdict(candidate, best, results, plan, spec) if candidate else ""
    if plan.mode != "auto" or best.kind is Kind.EXACT:
        has_8_bits = any(row.kind is not Kind.EXACT and results[row].error <= plan.tolerance for row in working)
        fell_back = Code.NO_8BIT_ATTENTION if kinds == MODES["auto"] and not has_8_bits else None
        return AttentionChoice(best, guard, text, reasons, fell_back, verdict)
    attend = partial(_exact_if_short, guard, guard)
    return AttentionChoice(best, attend, text, (*reasons, EXACT_IF_SHORT), verdict=verdict)


def _verdict(
    candidate: Backend, best: Backend, results: Mapping[Backend, ProbeResult], plan: AttentionPlan, spec: AttentionSpec
) -> str:
    if candidate is best:
        return "It is the fastest here, and runs under the guard."
    if candidate.kind not in MODES[plan.mode]:
        cause = f"it is {candidate.kind.value}, and the mode is {plan.mode}"
    elif candidate in results and (failure := results[candidate].failure):
        cause = failure
    elif spec.device.type != "cuda":
        cause = f"kernels are not timed on {spec.device}"
    else:
        is_beyond = candidate.kind is not Kind.EXACT and results[candidate].error > plan.tolerance
        cause = "it is beyond the tolerance" if is_beyond else "it is no faster here"
    return f"{best.name} runs in its place: {cause}."


def guarded(backend: Backend, spec: AttentionSpec, tolerance: float, stats: GuardStats) -> Guard:
    # A kernel cannot vouch for itself. Flash splits the keys of a few queries over the card, which suits the sample.
    others = [kernel for kernel in fastest_kernels(spec) if kernel != backend.kernel]
    reference = on_kernels(sorted(others, key=lambda kernel: kernel != "flash"))
    return Guard(backend, reference, on_kernels(others), tolerance, stats, backend.kind is not Kind.EXACT)


def working_kernels(spec: AttentionSpec) -> tuple[str, ...]:
    """SDPA's, in a fixed order, which makes it fit for a cache key."""
    return tuple(row.kernel for row in _sdpa_rows(spec) if row.kernel)


def fastest_kernels(spec: AttentionSpec) -> tuple[str, ...]:
    """The same, with the fastest first."""
    rows = _sdpa_rows(spec)
    best = fastest(timings(rows, spec)) if len(rows) > 1 else None
    return tuple(row.kernel for row in sorted(rows, key=lambda row: row.name != best) if row.kernel)


def heads_within(limit: float, spec: AttentionSpec, tokens: int, most: int) -> int:
    """How many heads exact attention does in `limit` seconds on this card, from 1 to `most`, in groups of one size."""
    rows = _sdpa_rows(spec)
    if not rows or (seconds := min(timings(rows, spec).values())) == math.inf:
        return most
    one_head = seconds / TIMED_HEADS * (tokens / TIMED_TOKENS) ** 2
    return max(size for size in range(1, most + 1) if size == 1 or (most % size == 0 and size * one_head <= limit))


def _sdpa_rows(spec: AttentionSpec) -> list[Backend]:
    return [row for row in BACKENDS if row.kernel and probe(row, spec).failure is None]


def _passed_over(results: Mapping[Backend, ProbeResult], rivals: Sequence[Backend]) -> Iterator[str]:
    for row, result in results.items():
        if result.failure is None and row not in rivals:
            yield f"{row.name} is beyond the tolerance: its error is {result.error:.3f}."
        # That a library is not installed is no news, unless it is Triton.
        elif result.failure is not None and (not result.absent or result.failure.startswith("triton")):
            yield f"Not {row.name}: {result.failure}."


def _exact_if_short(
    guard: Guard, attend: Attention, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext
) -> Tensor:
    if len(q) >= SHORTEST:
        return attend(q, k, v, heads, context)
    guard.stats.short_calls += 1
    return guard.fallback(q, k, v, heads, **context.lse_argument(heads))


def timings(
    backends: Sequence[Backend], spec: AttentionSpec, check_cancel: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Seconds by name, on a CUDA device, for backends that passed the probe."""

    def runs() -> dict[str, Callable[[], Tensor]]:
        generator = torch.Generator(spec.device).manual_seed(0)
        shape = (3, TIMED_TOKENS, TIMED_HEADS * spec.head_size)
        q, k, v = torch.randn(shape, generator=generator, device=spec.device, dtype=spec.dtype)
        return {backend.name: partial(backend, q, k, v, TIMED_HEADS, AttentionContext()) for backend in backends}

    task = (
        "attention",
        spec.dtype,
        spec.head_size,
        TIMED_HEADS,
        TIMED_TOKENS,
        *(row.variant for row in backends if row.variant),
    )
    return selector.timings(task, [backend.name for backend in backends], spec.device, runs, check_cancel)
