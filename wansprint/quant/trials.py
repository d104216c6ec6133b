"""Probes and times the matmul kernels on a device."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..kernels.matmul import MatmulKernel, linear, quantize_tokens
from ..kernels.quantize import FP8, Parts
from ..kernels.select import BlockWork, Run, selector
from ..util.errors import WanSprintError
from ..util.libraries import torchao
from ..util.quality import relative_error
from .format import CHANNEL_DTYPE, Format, RowScaled
from .table import format_for

# This is tokens × width. At the 14B model's width it makes 4096 tokens, which fill a large card for a millisecond.
TIMED_VALUES = 4096 * 5120
DISTINCT_ROWS = 128
TIMING_VRAM = 2 << 30


def weight_for(kernel: MatmulKernel, weight: Tensor, dtype: torch.dtype, centre: Tensor | None = None) -> Parts:
    """Rounds a weight to nearest in the kernel's format, and adds the constants for a model of this dtype."""
    format = format_for(kernel)
    centre = centre if format.worst_layer_error else None
    return {**format.quantize(weight, centre).parts, **format.constants(weight.device, dtype)}


def failures(
    kernels: Sequence[MatmulKernel], device: torch.device, dtype: torch.dtype, check_cancel: Run = lambda: None
) -> dict[MatmulKernel, str | None]:
    """Says for each kernel why it cannot be used, or None if it can."""
    own = {(kernel, device, dtype): partial(_error, kernel, device, dtype) for kernel in kernels if kernel.in_triton}
    selector.start_building(own)
    for kernel in kernels:
        if not kernel.in_triton:  # Their libraries load while Triton builds the others.
            why_not(kernel, device, dtype)
    selector.wait_for(own, check_cancel)
    return {kernel: why_not(kernel, device, dtype) for kernel in kernels}


def why_not(kernel: MatmulKernel, device: torch.device, dtype: torch.dtype) -> str | None:
    needs = ""
    if kernel.dtype == FP8:
        needs = ", which takes an RTX 40 card or newer"
        try:
            torchao("quantization")
        except WanSprintError as error:
            return str(error)
    format = format_for(kernel)
    error_of_kernel = partial(_error, kernel, device, dtype)
    result = selector.probe((kernel, device, dtype), device, error_of_kernel, format.worst_probe_error)
    if result.failure is None or result.absent:
        return result.failure
    if result.ran:
        return f"{kernel.text} gives wrong numbers on {device}"
    return f"{device} cannot multiply in {format.name.upper()}{needs} ({result.failure})"


def _error(kernel: MatmulKernel, device: torch.device, dtype: torch.dtype) -> float:
    """Measures the relative error of a small matmul with an odd number of tokens."""
    values, weight = torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0))
    x = values[:49]
    bias = 8 * values[-1, :128]
    parts = weight_for(kernel, weight.to(device), dtype, (values[-2] / 2).to(device, CHANNEL_DTYPE))
    y = linear(kernel, quantize_tokens(kernel, x.to(device, dtype), parts, dtype), parts, bias.to(device, dtype), dtype)
    return relative_error(y.cpu(), x @ weight.t() + bias)


def matmul_seconds(
    kernels: Sequence[MatmulKernel],
    device: torch.device,
    dtype: torch.dtype,
    work: BlockWork,
    fused: bool,
    check_cancel: Run,
    make_room: Callable[[int], None],
) -> dict[str, float] | None:
    """Estimates the time of a block's matmuls on each kernel, from three of its layers. Only a GPU is timed.

    Each layer is timed with its quantizing. With `fused`, a compiler will merge the scaling of a kernel's raw result
    into the step that follows, so that is left out.
    """
    if device.type != "cuda":
        return None
    tokens = min(work.tokens, TIMED_VALUES // work.width)
    shapes = (work.width, work.width), (work.feed_forward, work.width), (work.width, work.feed_forward)
    task = ("matmul", dtype, shapes, tokens, fused)

    def runs() -> dict[str, Run]:
        make_room(TIMING_VRAM)
        normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        inputs = {columns: normal(tokens, columns, dtype=dtype) for _, columns in shapes}
        weights: dict[str, list[Parts]] = {}
        for format in map(format_for, kernels):
            if format.name not in weights:
                constants = format.constants(device, dtype)
                weights[format.name] = [{**_timed_weight(format, normal, *shape), **constants} for shape in shapes]

        def run_layer(kernel: MatmulKernel, number: int) -> None:
            weight = weights[format_for(kernel).name][number]
            rows, columns = shapes[number]
            x = quantize_tokens(kernel, inputs[columns], weight, dtype, after_gelu=number == 2)
            if fused and kernel.multiply:
                kernel.multiply(x.values, weight["weight"], dtype)
            else:
                linear(kernel, x, weight, inputs[rows][0], dtype)

        def run(kernel: MatmulKernel) -> None:
            for number in range(len(shapes)):
                run_layer(kernel, number)

        own = product((kernel for kernel in kernels if kernel.in_triton), range(len(shapes)))
        selector.build_ahead({(task, device, *layer): partial(run_layer, *layer) for layer in own}, check_cancel)
        return {kernel.name: partial(run, kernel) for kernel in kernels}

    seconds = selector.timings(task, [kernel.name for kernel in kernels], device, runs, check_cancel)
    timed = 2 * tokens * sum(rows * columns for rows, columns in shapes)
    return {name: each * work.in_matmuls / timed for name, each in seconds.items()}


def _timed_weight(format: Format, normal: Callable[..., Tensor], rows: int, columns: int) -> Parts:
    """Makes a weight of real values, since a card that multiplies zeros draws less power and runs faster."""
    if not isinstance(format, RowScaled):
        return format.round(normal(rows, columns, dtype=torch.bfloat16) / 64)
    some = format.round(normal(DISTINCT_ROWS, columns) / 64)
    return {**some, **{name: some[name].repeat(-(-rows // DISTINCT_ROWS), 1)[:rows] for name in ("weight", "scale")}}
