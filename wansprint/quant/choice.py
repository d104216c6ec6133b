"""Chooses the kernel that multiplies a model's layers on a device, from a format's name or `auto`, and says why."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..kernels.matmul import MatmulKernel
from ..kernels.select import WAN_14B, BlockWork, Run, best_for_block, selector, timings_text
from ..kernels.triton_trial import triton_works
from ..util.codes import Code, CodedWarning
from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from .format import Format
from .quantization import Quantization
from .table import FORMATS, NVFP4, format_for, format_names, kernels_for
from .trials import failures, matmul_seconds, why_not

FORMAT_WIN = 1.1
"""A less accurate format has to make a whole block this much faster, so that noise cannot change the picture."""


@dataclass(frozen=True)
class MatmulChoice:
    kernel: MatmulKernel | None
    """It is None where `auto` found nothing worth using."""
    why: str
    """Says what `auto` chose or passed over."""
    timed: str = ""
    keeps_nvfp4: bool = False
    """Whether the layers that the file holds in NVFP4 are faster as they are."""

    def quantization(self, kept_blocks: frozenset[int], config: WanConfig, keepable: frozenset[str]) -> Quantization:
        assert self.kernel is not None
        chosen = Quantization(self.kernel.name).keeping(kept_blocks, config)
        return replace(chosen, nvfp4_layers=frozenset(filter(chosen.covers, keepable))) if self.keeps_nvfp4 else chosen

    def warnings(self, device: torch.device) -> list[CodedWarning]:
        if self.kernel is None:
            return [CodedWarning(Code.NOT_QUANTIZED, self.why)]
        saves_time = self.kernel.native or device.type == "cpu"
        text = f"This card does better with {self.kernel.text}, so INT8 saves no time."
        return [] if saves_time else [CodedWarning(Code.INT8_NO_FASTER, text)]


def choose_matmul(
    format: str,
    device: torch.device,
    dtype: torch.dtype,
    work: BlockWork = WAN_14B,
    check_cancel: Run = lambda: None,
    *,
    make_room: Callable[[int], None] = lambda _: None,
    has_nvfp4: bool = False,
    converted_to: Format | None = None,
) -> MatmulChoice:
    """Probes the candidates, and times those that work. A named format that cannot run raises.

    `make_room` gets the bytes that a timing is about to need. `has_nvfp4` is for a file that the host would multiply
    in that format. With `converted_to`, only kernels that can read such weights are candidates.
    """
    if format not in format_names():
        raise WanSprintError(f"format is one of {', '.join(format_names())}, not {format!r}.")
    selector.begin_run()
    choose = partial(_choose, format, device, dtype, work, check_cancel, make_room, has_nvfp4, converted_to)
    # Kernels that passed their probes in an earlier process need none to lose. The winner is always probed.
    passed = selector.passed_before(device) if device.type == "cuda" else set()
    if passed:
        with suppress(WanSprintError):
            choice = choose(passed)
            if choice.kernel and why_not(choice.kernel, device, dtype) is None:
                return choice
    return choose(set())


def _choose(
    format: str,
    device: torch.device,
    dtype: torch.dtype,
    work: BlockWork,
    check_cancel: Run,
    make_room: Callable[[int], None],
    has_nvfp4: bool,
    converted_to: Format | None,
    passed: set[str],
) -> MatmulChoice:
    fused = triton_works(device)
    candidates = [kernel for kernel in kernels_for(device) if _is_candidate(kernel, format, fused, converted_to)]
    if has_nvfp4 and format == "auto":
        candidates += NVFP4.kernels
    causes = {kernel: _misfit(format_for(kernel), work) for kernel in candidates}
    labels = {kernel: f"{kernel.name} in {dtype}" for kernel in candidates if causes[kernel] is None}
    probed = failures([kernel for kernel in labels if labels[kernel] not in passed], device, dtype, check_cancel)
    causes |= probed
    if device.type == "cuda" and probed:
        known = selector.passed_before(device) - {labels[kernel] for kernel in probed}
        selector.record_passes(device, known | {labels[kernel] for kernel in probed if probed[kernel] is None})
    working = {kernel.name: kernel for kernel in candidates if causes[kernel] is None}
    # The last one wins here, and torch's own kernel tells best why a format cannot run.
    by_clarity = sorted(candidates, key=lambda kernel: (kernel.native, bool(kernel.multiply)))
    failed = {format_for(kernel).name: causes[kernel] for kernel in by_clarity if causes[kernel]}
    if format != "auto" and not working:
        raise WanSprintError(f"{format.upper()} cannot run: {failed[format]}\nOr set format to auto.")
    formats = {name: format_for(kernel) for name, kernel in working.items()}
    if set(formats.values()) <= {NVFP4}:
        return MatmulChoice(None, f"Not quantized: {'; '.join(dict.fromkeys(map(str, failed.values())))}")

    kernels = list(working.values())
    seconds = matmul_seconds(kernels, device, dtype, work, fused, check_cancel, make_room) if len(kernels) > 1 else None
    if seconds is None:
        why = f"auto chose {format_for(kernels[0]).name.upper()}, the most accurate that works on {device}."
        return _choice(format, kernels[0], why, "", device)
    grades = {name: (formats[name], kernel.native) for name, kernel in working.items()}
    others = {name: each for name, each in seconds.items() if formats[name] is not NVFP4}
    families = {name: each.name for name, each in formats.items()}
    family = families[best_for_block(others, families, work.matmul_share, FORMAT_WIN)]
    in_family = {name: each for name, each in others.items() if families[name] == family}
    best = working[best_for_block(in_family, grades, work.matmul_share)]
    timed = _timed(seconds, working)
    if formats[best_for_block(seconds, grades, work.matmul_share)] is NVFP4:
        why = "auto keeps the file's NVFP4, which ComfyUI multiplies faster than any 8 bits here."
        return MatmulChoice(best, why, timed, keeps_nvfp4=True)
    return _choice(format, best, f"auto chose {kernel_text(best)}, by the clock.", timed, device)


def kernel_text(kernel: MatmulKernel) -> str:
    return f"{format_for(kernel).name.upper()} on {kernel.text}"


def _is_candidate(kernel: MatmulKernel, wanted: str, fused: bool, converted_to: Format | None) -> bool:
    format = format_for(kernel)
    if wanted not in ("auto", format.name) or (kernel.in_triton and not fused):
        return False
    # The first format of a name is the general one, and its kernels can read the variants too.
    if converted_to and format is not next(each for each in FORMATS if each.name == converted_to.name):
        return False
    # One scale for a whole weight only spares passes that a compiler would fuse. A named format may be in the cache.
    return format.scaling != "tensor" or (wanted == "auto" and not fused)


def _choice(format: str, best: MatmulKernel, why: str, timed: str, device: torch.device) -> MatmulChoice:
    if format != "auto":
        return MatmulChoice(best, "", timed)
    if best.native or device.type == "cpu":
        return MatmulChoice(best, why, timed)
    return MatmulChoice(None, f"Not quantized: {device} has no 8-bit kernel that is faster than 16 bits", timed)


def _timed(seconds: Mapping[str, float], kernels: Mapping[str, MatmulKernel]) -> str:
    named = {kernel_text(kernels[name]): each for name, each in seconds.items()}
    return f"A block's matmuls at 480p, timed here: {timings_text(named)}."


def _misfit(format: Format, work: BlockWork) -> str | None:
    if math.gcd(work.width, work.feed_forward) % format.alignment:
        return f"{format.name.upper()} needs layers whose sizes are multiples of {format.alignment}"
    return None
