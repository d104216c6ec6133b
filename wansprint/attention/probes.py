"""Tests a backend against naive fp32 attention on a small input, once for each device, dtype and head size."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..kernels.sdpa import why_refused
from ..kernels.select import ProbeResult, selector
from ..util.errors import WanSprintError
from ..util.quality import relative_error
from .backends import AttentionSpec, Backend, Kind
from .context import AttentionContext
from .guard import Guard
from .measure import LSE_WEIGHT
from .sparse import SparseAttention

PROBE_HEADS = 3
# This is no multiple of a tile, and so short that unmasked padding keys would take a tenth of the softmax.
PROBE_TOKENS = 321
# Above these errors a backend is broken, not merely lossy.
WORST_ERROR = {Kind.EXACT: 0.02, Kind.EIGHT_BIT: 0.08, Kind.SPARSE: 0.08}
SPARSE_TOKENS = 2113
SPARSE_CLUSTERS = 4
SPARSE_BUDGET = 0.03


def triton_probes(backends: Sequence[Backend], spec: AttentionSpec) -> dict[object, Callable[[], float]]:
    return {(row, spec, False): partial(_error, row, spec) for row in backends if row.arithmetic}


def probe_all(
    backends: Sequence[Backend], spec: AttentionSpec, check_cancel: Callable[[], None]
) -> dict[Backend, ProbeResult]:
    selector.build_ahead(triton_probes(backends, spec), check_cancel)
    results = {}
    for row in backends:
        check_cancel()
        results[row] = probe(row, spec)
    return results


def probe(backend: Backend, spec: AttentionSpec, backward: bool = False) -> ProbeResult:
    """Tests the backend's output, or with `backward` its gradients for Q, K and V."""
    if not backend.runs_on(spec.device):
        return ProbeResult(failure=f"it does not run on {spec.device}")
    if spec.needs_lse and not backend.gives_lse:
        return ProbeResult(failure="it gives no log-sum-exp, which this kind of Wan needs")
    cause = backend.kernel and why_refused(backend.kernel, spec.head_size, spec.dtype, spec.device)
    if cause:
        return ProbeResult(failure=cause)
    error = partial(_gradient_error if backward else _error, backend, spec)
    return selector.probe((backend, spec, backward), spec.device, error, WORST_ERROR[backend.kind])


def probe_sparse(backend: Backend, guard: Guard, spec: AttentionSpec, check_cancel: Callable[[], None]) -> ProbeResult:
    """Tests block-mask estimation and the kernel's block-sparse form. The guard only supplies exact attention."""
    key = (backend, spec, Kind.SPARSE)
    error = partial(_sparse_error, backend, guard, spec)
    selector.build_ahead({key: error} if backend.arithmetic else {}, check_cancel)
    return selector.probe(key, spec.device, error, WORST_ERROR[Kind.SPARSE])


def _sparse_error(backend: Backend, guard: Guard, spec: AttentionSpec) -> float:
    """Measures the error on shuffled tokens that attend to their own cluster, so that skipping needs sorting."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, centres = torch.randn(4, SPARSE_TOKENS, PROBE_HEADS * spec.head_size, generator=generator, device="cpu")
    centres = centres[torch.randint(SPARSE_CLUSTERS, [SPARSE_TOKENS], generator=generator, device="cpu")]
    q, k, v = (t.to(spec.device, spec.dtype) for t in (centres + q / 2, centres + k / 2, v))
    lse = torch.full((PROBE_HEADS, SPARSE_TOKENS), math.nan, device=spec.device)
    sparse = SparseAttention(backend, guard, rounding=0)
    actual, _, skipped = sparse.attempt(SPARSE_BUDGET, q, k, v, PROBE_HEADS, AttentionContext(lse=lse))
    if not (skipped and all(skipped())):
        raise WanSprintError("it finds nothing to skip where there is much")
    return _distance(actual, lse, *_naive_attention(*(t.to("cpu", torch.float32) for t in (q, k, v))))


def _gradient_error(backend: Backend, spec: AttentionSpec) -> float:
    """Measures the gradients' error. Nodes run under inference_mode, which enable_grad alone does not undo."""
    with torch.inference_mode(False), torch.enable_grad():
        return _error(backend, spec, backward=True)


def _error(backend: Backend, spec: AttentionSpec, backward: bool = False) -> float:
    generator = torch.Generator().manual_seed(0)
    shape = (5, PROBE_TOKENS, PROBE_HEADS * spec.head_size)
    q, k, v, upstream, neighbourhoods = torch.randn(shape, generator=generator, device="cpu")
    if backend.kind is Kind.SPARSE:  # Such a kernel expects tokens that attend to their neighbours, as in a video.
        q, k = (t + neighbourhoods[torch.arange(PROBE_TOKENS) // 64] for t in (q, k))
    inputs = [t.to(spec.device, spec.dtype).requires_grad_(backward) for t in (q, k, v)]
    precise = [t.detach().to("cpu", torch.float32, copy=True).requires_grad_(backward) for t in inputs]
    lse = torch.full((PROBE_HEADS, PROBE_TOKENS), math.nan, device=spec.device) if spec.needs_lse else None
    actual = backend(inputs[0], inputs[1], inputs[2], PROBE_HEADS, AttentionContext(lse=lse))
    expected, expected_lse = _naive_attention(*precise)
    if (actual.shape, actual.dtype) != (expected.shape, spec.dtype):
        raise WanSprintError(f"it returns {actual.dtype} {list(actual.shape)} for {spec.dtype} {list(expected.shape)}")
    if backward:
        actual = torch.stack(torch.autograd.grad(actual, inputs, upstream.to(actual)))
        expected = torch.stack(torch.autograd.grad(expected, precise, upstream))
    return _distance(actual, lse, expected, expected_lse)


def _distance(actual: Tensor, lse: Tensor | None, expected: Tensor, expected_lse: Tensor) -> float:
    lse_error = 0.0 if lse is None else float((lse.cpu() - expected_lse).square().mean().sqrt())
    return math.hypot(relative_error(actual.detach().cpu(), expected.detach()), LSE_WEIGHT * lse_error)


def _naive_attention(*qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v = (t.unflatten(-1, (PROBE_HEADS, -1)).transpose(0, 1) for t in qkv)
    logits = q @ k.mT / q.shape[-1] ** 0.5
    return (logits.softmax(-1) @ v).transpose(0, 1).flatten(1), logits.logsumexp(-1)
