"""From a mode to a backend under the guard: probes each on this device, times the rivals, and gives the reasons."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..kernels.sdpa import on_kernels
from ..kernels.select import WAN_14B, BlockWork, ProbeResult, best_for_block, fastest, selector, timings_text
from ..util.errors import WanSprintError
from ..util.quality import relative_error
from .backends import BACKENDS, SDPA, XFORMERS, Attention, AttentionContext, AttentionSpec, Backend, Kind
from .guard import LSE_WEIGHT, Guard, GuardStats

MODES = {
    "auto": (Kind.EXACT, Kind.EIGHT_BIT),
    "exact": (Kind.EXACT,),
    "8bit": (Kind.EIGHT_BIT,),
    "sparse": (Kind.SPARSE,),
}
DENSE_TOLERANCE, SPARSE_TOLERANCE = 0.05, 0.25
# Below this many tokens, preparing and checking cost more than `auto` would save.
SHORTEST = 4096

PROBE_HEADS = 3
# No multiple of a tile, and so short that keys of padding would take a tenth of the softmax if they were not masked.
PROBE_TOKENS = 321
# Above these a backend is broken, not merely lossy.
WORST_ERROR = {Kind.EXACT: 0.02, Kind.EIGHT_BIT: 0.08, Kind.SPARSE: 0.08}
# Enough to fill a large card for milliseconds.
TIMED_HEADS, TIMED_TOKENS = 16, 16_381


@dataclass(frozen=True)
class AttentionPlan:
    mode: str
    tolerance: float
    """The relative error that a head may have."""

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
    fell_back: bool = False
    """`auto` found no 8-bit kernel that works on this GPU."""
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
    # Off a GPU, 8-bit attention is only an imitation, and slow.
    kinds = (Kind.EXACT,) if plan.mode == "auto" and spec.device.type != "cuda" else MODES[plan.mode]
    left_out = ([] if xformers else [XFORMERS]) + ([SDPA] if _sdpa_rows(spec) else [])  # the default is one of those
    rows = [row for row in [*BACKENDS, *filter(None, [candidate])] if row.kind in kinds and row not in left_out]
    results = probe_all([row for row in rows if row.runs_on(spec.device)], spec, check_cancel)
    working = [row for row, result in results.items() if result.failure is None]
    if not working:
        causes = " ".join(f"{row.name}: {result.failure}." for row, result in results.items())
        raise WanSprintError(f"{plan.mode} attention cannot run on {spec.device}. {causes} Or choose another mode.")

    rivals = [row for row in working if row.kind is Kind.EXACT or results[row].error <= plan.tolerance]
    best = rivals[0] if rivals else min(working, key=lambda row: results[row].error)
    reasons = []
    if len(rivals) > 1 and spec.device.type == "cuda":
        seconds = timings(rivals, spec, check_cancel)
        winner = best_for_block(seconds, {row.name: row.grade for row in rivals}, 1 - work.matmul_share)
        best = next(row for row in rivals if row.name == winner)
        reasons.append(f"Timed here: {timings_text(seconds)}.")
    if kinds != MODES[plan.mode]:
        reasons.append(f"8-bit attention is no faster on {spec.device}.")
    reasons += _passed_over(results, rivals)

    text = f"Self-attention: {best.kind.value}, on {best.name}."
    guard = guarded(best, spec, plan.tolerance, stats)
    verdict = _verdict(candidate, best, results, plan, spec) if candidate else ""
    if plan.mode != "auto" or best.kind is Kind.EXACT:
        fell_back = kinds == MODES["auto"] and all(row.kind is Kind.EXACT for row in rivals)
        return AttentionChoice(best, guard, text, tuple(reasons), fell_back, verdict)
    reasons.append(f"Exact below {SHORTEST} tokens, where that is faster.")
    return AttentionChoice(best, partial(_exact_if_short, guard), text, tuple(reasons), verdict=verdict)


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
    return Guard(backend, reference, on_kernels(others), tolerance, stats)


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


def _exact_if_short(guard: Guard, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Tensor:
    if len(q) >= SHORTEST:
        return guard(q, k, v, heads, context)
    guard.stats.short_calls += 1
    return guard.fallback(q, k, v, heads, **context.lse_argument(heads))


def probe_all(
    backends: Sequence[Backend], spec: AttentionSpec, check_cancel: Callable[[], None]
) -> dict[Backend, ProbeResult]:
    own = {(row, spec, False): partial(_error, row, spec) for row in backends if row.arithmetic}
    selector.build_ahead(own, check_cancel)
    results = {}
    for row in backends:
        check_cancel()
        results[row] = probe(row, spec)
    return results


def probe(backend: Backend, spec: AttentionSpec, backward: bool = False) -> ProbeResult:
    """With `backward`, of the gradients of Q, K and V."""
    if not backend.runs_on(spec.device):
        return ProbeResult(failure=f"it does not run on {spec.device}")
    if spec.needs_lse and not backend.gives_lse:
        return ProbeResult(failure="it gives no log-sum-exp, which this kind of Wan needs")
    error = partial(_gradient_error if backward else _error, backend, spec)
    return selector.probe((backend, spec, backward), spec.device, error, WORST_ERROR[backend.kind])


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


def _gradient_error(backend: Backend, spec: AttentionSpec) -> float:
    """Nodes run under inference_mode, which enable_grad alone does not undo."""
    with torch.inference_mode(False), torch.enable_grad():
        return _error(backend, spec, backward=True)


def _error(backend: Backend, spec: AttentionSpec, backward: bool = False) -> float:
    generator = torch.Generator().manual_seed(0)
    q, k, v, upstream, places = torch.randn(
        5, PROBE_TOKENS, PROBE_HEADS * spec.head_size, generator=generator, device="cpu"
    )
    if backend.kind is Kind.SPARSE:  # it counts on tokens that attend to their neighbours, as a video's do
        q, k = (t + places[torch.arange(PROBE_TOKENS) // 64] for t in (q, k))
    inputs = [t.to(spec.device, spec.dtype).requires_grad_(backward) for t in (q, k, v)]
    precise = [t.detach().to("cpu", torch.float32, copy=True).requires_grad_(backward) for t in inputs]
    lse = torch.full((PROBE_HEADS, PROBE_TOKENS), math.nan, device=spec.device) if spec.needs_lse else None
    actual = backend(inputs[0], inputs[1], inputs[2], PROBE_HEADS, AttentionContext(lse=lse))
    expected, expected_lse = _by_definition(*precise)
    if (actual.shape, actual.dtype) != (expected.shape, spec.dtype):
        raise WanSprintError(f"it returns {actual.dtype} {list(actual.shape)} for {spec.dtype} {list(expected.shape)}")
    if backward:
        actual = torch.stack(torch.autograd.grad(actual, inputs, upstream.to(actual)))
        expected = torch.stack(torch.autograd.grad(expected, precise, upstream))
    missed = 0.0 if lse is None else float((lse.cpu() - expected_lse).square().mean().sqrt())
    return math.hypot(relative_error(actual.detach().cpu(), expected.detach()), LSE_WEIGHT * missed)


def _by_definition(*qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = (t.unflatten(-1, (PROBE_HEADS, -1)).transpose(0, 1) for t in qkv)
    logits = q @ k.mT / q.shape[-1] ** 0.5
    return (logits.softmax(-1) @ v).transpose(0, 1).flatten(1), logits.logsumexp(-1)
