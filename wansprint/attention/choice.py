"""From a mode to a backend under the guard, with the reasons for the user."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..errors import WanSprintError
from .backends import BACKENDS, SDPA, XFORMERS, Backend, Kind
from .exact import Attention, on_kernels
from .guard import Guard, Tally
from .probe import Site, probe
from .timing import HEADS, TOKENS, fastest, seconds

MODES = {
    "auto": (Kind.EXACT, Kind.EIGHT_BIT),
    "exact": (Kind.EXACT,),
    "8bit": (Kind.EIGHT_BIT,),
    "sparse": (Kind.SPARSE,),
}
DENSE_TOLERANCE, SPARSE_TOLERANCE = 0.05, 0.25
# Below this many tokens, preparing and checking cost more than `auto` would save.
SHORTEST = 4096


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
class Choice:
    backend: Backend
    attend: Attention
    text: str
    fell_back: bool = False
    """`auto` found no 8-bit kernel that works on this GPU."""


def working_kernels(site: Site) -> tuple[str, ...]:
    """SDPA's, in a fixed order, which makes it fit for a cache key."""
    return tuple(backend.kernel for backend in _sdpa_rows(site) if backend.kernel)


def fastest_kernels(site: Site) -> tuple[str, ...]:
    """The same, with the fastest first."""
    best = fastest(_sdpa_rows(site) or [SDPA], site)
    return tuple(sorted(working_kernels(site), key=lambda kernel: kernel != best.kernel))


def heads_within(limit: float, site: Site, tokens: int, most: int) -> int:
    """How many heads exact attention does in `limit` seconds on this card, from 1 to `most`, in groups of one size."""
    if not (rows := _sdpa_rows(site)):
        return most
    one_head = min(seconds(row, site) for row in rows) / HEADS * (tokens / TOKENS) ** 2
    return max(size for size in range(1, most + 1) if size == 1 or (most % size == 0 and size * one_head <= limit))


def choose(
    plan: AttentionPlan, site: Site, tally: Tally, xformers: bool = True, check: Callable[[], None] = lambda: None
) -> Choice:
    """`check` is called between backends, and cancels by raising."""
    # Off a GPU, 8-bit attention is only an imitation, and slow.
    kinds = (Kind.EXACT,) if plan.mode == "auto" and site.device.type != "cuda" else MODES[plan.mode]
    rows = [row for row in BACKENDS if row.kind in kinds and row.runs_on(site.device)]
    left_out = ([] if xformers else [XFORMERS]) + ([SDPA] if _sdpa_rows(site) else [])  # the default is one of those
    verdicts = {}
    for row in (row for row in rows if row not in left_out):
        check()
        verdicts[row] = probe(row, site)
        if site.device.type == "cuda" and verdicts[row].failure is None and len(rows) > 1:
            check()
            seconds(row, site)
    working = [row for row, verdict in verdicts.items() if verdict.failure is None]
    if not working:
        causes = " ".join(f"{row.name}: {verdict.failure}." for row, verdict in verdicts.items())
        raise WanSprintError(f"{plan.mode} attention cannot run on {site.device}. {causes} Or choose another mode.")
    within = [row for row in working if row.kind is Kind.EXACT or verdicts[row].error <= plan.tolerance]
    best = fastest(within, site) if within else min(working, key=lambda row: verdicts[row].error)

    lines = [f"Self-attention: {best.kind.value}, on {best.name}."]
    if len(within) > 1 and site.device.type == "cuda":
        lines.append(f"Timed here: {', '.join(f'{row.name} {1000 * seconds(row, site):.1f} ms' for row in within)}.")
    if kinds != MODES[plan.mode]:
        lines.append(f"8-bit attention is no faster on {site.device}.")
    for row, verdict in verdicts.items():
        if verdict.failure is None and row not in within:
            lines.append(f"{row.name} is beyond the tolerance: its error is {verdict.error:.3f}.")
        # That a library is not installed is no news, unless it is Triton.
        elif verdict.failure is not None and (not verdict.absent or verdict.failure.startswith("triton")):
            lines.append(f"Not {row.name}: {verdict.failure}.")

    guard = guarded(best, site, plan.tolerance, tally)
    if plan.mode != "auto" or best.kind is Kind.EXACT:
        fell_back = kinds == MODES["auto"] and all(row.kind is Kind.EXACT for row in within)
        return Choice(best, guard, "\n".join(lines), fell_back)
    lines.append(f"Exact below {SHORTEST} tokens, where that is faster.")
    return Choice(best, _by_length(guard.fallback, guard, tally), "\n".join(lines))


def guarded(backend: Backend, site: Site, tolerance: float, tally: Tally) -> Guard:
    # A kernel cannot vouch for itself. Flash splits the keys of a few queries over the card, which suits the sample.
    others = [kernel for kernel in fastest_kernels(site) if kernel != backend.kernel]
    reference = on_kernels(sorted(others, key=lambda kernel: kernel != "flash"))
    return Guard(backend.attend, reference, on_kernels(others), tolerance, tally)


def _sdpa_rows(site: Site) -> list[Backend]:
    return [backend for backend in BACKENDS if backend.kernel and probe(backend, site).failure is None]


def _by_length(short: Attention, long: Attention, tally: Tally) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        tally.short_calls += len(q) < SHORTEST
        return (short if len(q) < SHORTEST else long)(q, k, v, heads)

    return attend
