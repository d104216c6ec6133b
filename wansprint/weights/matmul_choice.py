"""From a format, or `auto`, to the kernel that multiplies a model's layers here, and the reasons."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ..kernels.matmul import KITCHEN_FP8, KITCHEN_NVFP4, MatmulKernel, kernels_for
from ..kernels.matmul_trials import failures, matmul_seconds
from ..kernels.select import WAN_14B, BlockWork, Run, best_for_block, selector, timings_text
from ..kernels.triton_trial import triton_works
from ..util.codes import Code, CodedWarning
from ..util.errors import WanSprintError

FORMATS = ("auto", "fp8", "int8")
FORMAT_WIN = 1.1
"""How much faster a less accurate format has to make a whole block. Noise in a timing must not change the picture."""


@dataclass(frozen=True)
class MatmulChoice:
    kernel: MatmulKernel | None
    """None where `auto` found nothing worth using."""
    why: str
    """What `auto` chose or passed over."""
    timed: str = ""
    keeps_nvfp4: bool = False
    """The layers that the file holds in NVFP4 are faster as they are."""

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
    is_converted: bool = False,
) -> MatmulChoice:
    """A named format that cannot run raises. `make_room` gets the bytes that a timing is about to need.

    `has_nvfp4` is for a file that the host would multiply in that format, and `is_converted` for weights in our own.
    """
    if format not in FORMATS:
        raise WanSprintError(f"format is one of {', '.join(FORMATS)}, not {format!r}.")
    selector.begin_run()
    fused = triton_works(device)
    rows = [kernel for kernel in kernels_for(device) if format in ("auto", kernel.format)]
    rows = [kernel for kernel in rows if not (kernel.stock_format and is_converted)]
    # One scale for a whole weight only spares passes that a compiler would fuse. `fp8` may have a package in the cache.
    rows = [kernel for kernel in rows if kernel is not KITCHEN_FP8 or (format == "auto" and not fused)]
    rows = [kernel for kernel in rows if fused or not kernel.in_triton]
    rows += [KITCHEN_NVFP4] * (has_nvfp4 and format == "auto")
    causes = {kernel: _misfit(kernel, work) for kernel in rows}
    causes |= failures([kernel for kernel in rows if causes[kernel] is None], device, dtype, check_cancel)
    working = {kernel.name: kernel for kernel in rows if causes[kernel] is None}
    # torch's own kernel tells best why a format cannot run.
    failed = {k.format: causes[k] for k in sorted(rows, key=lambda k: (k.native, bool(k.multiply))) if causes[k]}
    if format != "auto" and not working:
        raise WanSprintError(f"{format.upper()} cannot run: {failed[format]}\nOr set format to auto.")
    if working.keys() <= {KITCHEN_NVFP4.name}:
        return MatmulChoice(None, f"Not quantized: {'; '.join(dict.fromkeys(map(str, failed.values())))}")

    kernels = list(working.values())
    seconds = matmul_seconds(kernels, device, dtype, work, fused, check_cancel, make_room) if len(kernels) > 1 else None
    if seconds is None:
        why = f"auto chose {kernels[0].format.upper()}, the most accurate that works on {device}."
        return _choice(format, kernels[0], why, "", device)
    grades = {name: (kernel.dtype, kernel.stock_format, kernel.native) for name, kernel in working.items()}
    keeps_nvfp4 = best_for_block(seconds, grades, work.matmul_share) == KITCHEN_NVFP4.name
    others = {name: each for name, each in seconds.items() if name != KITCHEN_NVFP4.name}
    dtypes = {name: kernel.dtype for name, kernel in working.items()}
    chosen = dtypes[best_for_block(others, dtypes, work.matmul_share, FORMAT_WIN)]
    in_format = {name: each for name, each in others.items() if dtypes[name] == chosen}
    best = working[best_for_block(in_format, grades, work.matmul_share)]
    if keeps_nvfp4:
        why = "auto keeps the file's NVFP4, which ComfyUI multiplies faster than any 8 bits here."
        return MatmulChoice(best, why, _timed(seconds, working), keeps_nvfp4=True)
    why = f"auto chose {best.format.upper()} on {best.text}, by the clock."
    return _choice(format, best, why, _timed(seconds, working), device)


def _choice(format: str, best: MatmulKernel, why: str, timed: str, device: torch.device) -> MatmulChoice:
    if format != "auto":
        return MatmulChoice(best, "", timed)
    if best.native or device.type == "cpu":
        return MatmulChoice(best, why, timed)
    return MatmulChoice(None, f"Not quantized: {device} has no 8-bit kernel that is faster than 16 bits", timed)


def _timed(seconds: Mapping[str, float], kernels: Mapping[str, MatmulKernel]) -> str:
    named = {f"{kernels[name].format.upper()} on {kernels[name].text}": each for name, each in seconds.items()}
    return f"A block's matmuls at 480p, timed here: {timings_text(named)}."


def _misfit(kernel: MatmulKernel, work: BlockWork) -> str | None:
    if math.gcd(work.width, work.feed_forward) % kernel.alignment:
        return f"{kernel.format.upper()} needs layers whose sizes are multiples of {kernel.alignment}"
    return None
