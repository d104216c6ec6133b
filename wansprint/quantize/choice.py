"""From a format to a kernel that gave the right numbers on this device."""

import functools
import math
from dataclasses import dataclass

import torch

from ..errors import WanSprintError, first_line
from ..libraries import torchao
from ..numerics import relative_error
from ..timings import kept_seconds, least_seconds
from .fp8 import FP8, quantize_rows
from .int8 import rotated_rows, token_rotation
from .product import INT8_EXPANDED, KERNELS, Kernel, linear, quantize_tokens

FORMATS = ("auto", "fp8", "int8")
WORST_ERROR = 0.1
TIMED_SIZE = 4096


@dataclass(frozen=True)
class Choice:
    kernel: Kernel | None
    """None where `auto` found nothing worth using."""
    why: str
    """What `auto` chose or passed over."""

    def warnings(self, device: torch.device) -> list[str]:
        if self.kernel is None:
            return [self.why]
        saves_time = self.kernel.native or device.type == "cpu"
        return [] if saves_time else [f"This card does better with {self.kernel.text}, so INT8 saves no time."]


def choose_kernel(format: str, device: torch.device, dtype: torch.dtype, sizes: frozenset[int] = frozenset()) -> Choice:
    """`sizes` are those of the layers. A named format that cannot run raises."""
    if format not in FORMATS:
        raise WanSprintError(f"format is one of {', '.join(FORMATS)}, not {format!r}.")
    causes = {}
    for name in FORMATS[1:] if format == "auto" else [format]:
        rows = [kernel for kernel in kernels_for(device) if kernel.format == name]
        failures = {kernel: _misfit(kernel, sizes) or why_not(kernel, device, dtype) for kernel in rows}
        working = [kernel for kernel, failure in failures.items() if failure is None]
        if not working:
            causes[name] = str(failures[rows[0]])
            continue
        timed = device.type == "cuda" and len(working) > 1
        best = min(working, key=lambda kernel: seconds(kernel, device, dtype)) if timed else working[0]
        if format != "auto":
            return Choice(best, "")
        if best.native or device.type == "cpu":
            because = f", since {causes['fp8']}" if causes else f", since it works on {device}"
            return Choice(best, f"auto chose {name.upper()}{because}.")
        causes[name] = f"{device} has no INT8 kernel that is faster than 16 bits"
    if format != "auto":
        raise WanSprintError(f"{format.upper()} cannot run: {causes[format]}\nOr set format to auto.")
    return Choice(None, f"Not quantized: {'; '.join(dict.fromkeys(causes.values()))}")


def kernels_for(device: torch.device) -> list[Kernel]:
    """A CPU imitates both formats. No GPU imitates FP8, since `fp8` is asked for to gain time."""
    if device.type == "cpu":
        return [kernel for kernel in KERNELS.values() if not kernel.native]
    return [kernel for kernel in KERNELS.values() if kernel.native or kernel is INT8_EXPANDED]


@functools.cache
def why_not(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs a small product, with an odd number of tokens."""
    x, weight = torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0))
    x = x[:49]
    try:
        torchao("quantization")
    except WanSprintError as error:
        return str(error)
    try:
        codes = (quantize_rows if kernel.codes == FP8 else rotated_rows)(weight.to(device))
        tokens = quantize_tokens(kernel, x.to(device, dtype), token_rotation(device, dtype))
        y = linear(kernel, tokens, codes, None, dtype).cpu()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        needs = ", which takes an RTX 40 card or newer" * (kernel.codes == FP8)
        return f"{device} cannot multiply in {kernel.format.upper()}{needs} ({first_line(error)})"
    right = relative_error(y, x @ weight.t()) < WORST_ERROR
    return None if right else f"{kernel.text} gives wrong numbers on {device}"


@functools.cache
def seconds(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> float:
    def measure() -> float:
        generator, shape = torch.Generator(device).manual_seed(0), (2, TIMED_SIZE, TIMED_SIZE)
        x, weight = torch.randint(-100, 100, shape, generator=generator, device=device).to(kernel.codes)
        return least_seconds(lambda: kernel.multiply(x, weight, dtype), device)

    return kept_seconds(
        (kernel.name, dtype, TIMED_SIZE, torch.cuda.get_device_name(device), torch.__version__), measure
    )


def _misfit(kernel: Kernel, sizes: frozenset[int]) -> str | None:
    if math.gcd(*sizes) % kernel.alignment:
        return f"{kernel.format.upper()} needs layers whose sizes are multiples of {kernel.alignment}"
    return None
