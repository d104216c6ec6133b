"""Trusts a backend only after it gave the right numbers here."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import WanSprintError, first_line
from ..numerics import relative_error
from .backends import Backend, Kind

HEADS = 3
# No multiple of a tile, and so short that keys of padding would take a tenth of the softmax if they were not masked.
TOKENS = 321
# Above these a backend is broken, not merely lossy.
WORST_ERROR = {Kind.EXACT: 0.02, Kind.EIGHT_BIT: 0.08, Kind.SPARSE: 0.08}


class Site(NamedTuple):
    """Where attention is to run."""

    device: torch.device
    dtype: torch.dtype
    head_size: int


@dataclass(frozen=True)
class Verdict:
    error: float = float("nan")
    """Relative, against fp32."""
    failure: str | None = None
    """Why the backend cannot be used. None if it can."""
    absent: bool = False
    """The failure is only that its package is not installed."""


@functools.cache
def probe(backend: Backend, site: Site) -> Verdict:
    return _verdict(backend, site, backward=False)


@functools.cache
def probe_backward(backend: Backend, site: Site) -> Verdict:
    """Of the gradients of Q, K and V. Nodes run under inference_mode, which no_grad's opposite does not undo."""
    with torch.inference_mode(False), torch.enable_grad():
        return _verdict(backend, site, backward=True)


@contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    """A backend may draw from the global generators, and SDPA warns of each kernel that it cannot use."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _verdict(backend: Backend, site: Site, backward: bool) -> Verdict:
    if not backend.runs_on(site.device):
        return Verdict(failure=f"it does not run on {site.device}")
    try:
        with leaving_no_trace(site.device):
            error = _error(backend, site, backward)
    except torch.OutOfMemoryError:  # says nothing about the backend, so it must not be cached
        raise
    except ModuleNotFoundError as missing:
        return Verdict(failure=f"{missing.name} is not installed", absent=True)
    except Exception as failure:  # a library that does not fit this machine may raise anything
        return Verdict(failure=first_line(_root_cause(failure)).rstrip(".:"))
    if error < WORST_ERROR[backend.kind]:
        return Verdict(error)
    return Verdict(error, f"it gives wrong numbers (relative error {error:.2g})")


def _root_cause(error: BaseException) -> BaseException:
    """Triton wraps an error once for each function that it was compiling."""
    return _root_cause(error.__cause__) if error.__cause__ else error


def _error(backend: Backend, site: Site, backward: bool) -> float:
    generator = torch.Generator().manual_seed(0)
    q, k, v, upstream, places = torch.randn(5, TOKENS, HEADS * site.head_size, generator=generator, device="cpu")
    if backend.kind is Kind.SPARSE:  # it counts on tokens that attend to their neighbours, as a video's do
        q, k = (t + places[torch.arange(TOKENS) // 64] for t in (q, k))
    inputs = [t.to(site.device, site.dtype).requires_grad_(backward) for t in (q, k, v)]
    precise = [t.detach().to("cpu", torch.float32, copy=True).requires_grad_(backward) for t in inputs]
    actual, expected = backend.attend(inputs[0], inputs[1], inputs[2], HEADS), _by_definition(*precise)
    if (actual.shape, actual.dtype) != (expected.shape, site.dtype):
        raise WanSprintError(f"it returns {actual.dtype} {list(actual.shape)} for {site.dtype} {list(expected.shape)}")
    if backward:
        actual = torch.stack(torch.autograd.grad(actual, inputs, upstream.to(actual)))
        expected = torch.stack(torch.autograd.grad(expected, precise, upstream))
    return relative_error(actual.detach().cpu(), expected.detach())


def _by_definition(*qkv: Tensor) -> Tensor:
    q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(0, 1) for t in qkv)
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1).flatten(1)
