"""Probes and times the matmul kernels on a device."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..util.errors import WanSprintError
from ..util.libraries import torchao
from ..util.quality import relative_error
from . import kitchen
from .matmul import MatmulKernel, linear, quantize_tokens
from .quantize import (
    CHANNEL_DTYPE,
    FP8,
    NVFP4,
    QuantizedWeight,
    checked_rows,
    quantize_rows,
    to_rotated,
    token_rotation,
    with_centre,
    with_sample,
)
from .select import BlockWork, Run, selector

# Above these a kernel is broken, not merely lossy.
WORST_ERROR = {torch.int8: 0.1, FP8: 0.1, NVFP4: 0.25}
# Tokens × width. At the 14B model's width that is 4096 tokens, which fill a large card for a millisecond.
TIMED_VALUES = 4096 * 5120
DISTINCT_ROWS = 128
TIMING_VRAM = 2 << 30


def weight_for(kernel: MatmulKernel, weight: Tensor, centre: Tensor | None = None) -> QuantizedWeight:
    """Gives it in the kernel's format, rounded to nearest."""
    if kernel.dtype == NVFP4:
        return kitchen.to_nvfp4(weight)
    if kernel.dtype == FP8:
        rounded = quantize_rows(weight, weight.abs().amax().expand(len(weight), 1) if kernel.stock_format else None)
    else:
        rounded = to_rotated(weight, centre is not None or not kernel.stock_format)
    return with_sample(with_centre(rounded, centre, weight), checked_rows(weight))


def failures(
    kernels: Sequence[MatmulKernel], device: torch.device, dtype: torch.dtype, check_cancel: Run = lambda: None
) -> dict[MatmulKernel, str | None]:
    """Why each cannot be used, or None."""
    own = {(kernel, device, dtype): partial(_error, kernel, device, dtype) for kernel in kernels if kernel.in_triton}
    selector.build_ahead(own, check_cancel)
    return {kernel: why_not(kernel, device, dtype) for kernel in kernels}


def why_not(kernel: MatmulKernel, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        if kernel.dtype == FP8:
            torchao("quantization")
    except WanSprintError as error:
        return str(error)
    error_of_kernel = partial(_error, kernel, device, dtype)
    result = selector.probe((kernel, device, dtype), device, error_of_kernel, WORST_ERROR[kernel.dtype])
    if result.failure is None or result.absent:
        return result.failure
    if result.ran:
        return f"{kernel.text} gives wrong numbers on {device}"
    needs = ", which takes an RTX 40 card or newer" * (kernel.dtype == FP8)
    return f"{device} cannot multiply in {kernel.format.upper()}{needs} ({result.failure})"


def _error(kernel: MatmulKernel, device: torch.device, dtype: torch.dtype) -> float:
    """Of a small matmul, with an odd number of tokens."""
    x, weight = torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0))
    x, bias, centre = x[:49], 8 * x[-1, :128], (x[-2] / 2).to(device, CHANNEL_DTYPE)
    y = _layer(
        kernel, weight_for(kernel, weight.to(device), centre), bias.to(device, dtype), False, x.to(device, dtype)
    )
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
    """What all of a block's matmuls take on each kernel, by name, from three of its layers. Only a GPU is timed.

    Each layer is timed with its quantizing. With `fused`, a compiler will merge the scaling of a kernel's sums into the
    step that follows, so that is left out.
    """
    if device.type != "cuda":
        return None
    tokens = min(work.tokens, TIMED_VALUES // work.width)
    shapes = (work.width, work.width), (work.feed_forward, work.width), (work.width, work.feed_forward)

    def runs() -> dict[str, Run]:
        make_room(TIMING_VRAM)
        normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        inputs = {columns: normal(tokens, columns, dtype=dtype) for _, columns in shapes}
        weights: dict[torch.dtype, list[QuantizedWeight]] = {}
        for kernel in kernels:
            if kernel.dtype not in weights:
                weights[kernel.dtype] = [_timed_weight(kernel, normal, *shape) for shape in shapes]

        def run(kernel: MatmulKernel) -> None:
            layer = _unscaled_layer if fused and kernel.multiply else _layer
            for number, (weight, (rows, columns)) in enumerate(zip(weights[kernel.dtype], shapes, strict=True)):
                layer(kernel, weight, inputs[rows][0], number == 2, inputs[columns])

        return {kernel.name: partial(run, kernel) for kernel in kernels}

    task = ("matmul", dtype, shapes, tokens, fused)
    seconds = selector.timings(task, [kernel.name for kernel in kernels], device, runs, check_cancel)
    timed = 2 * tokens * sum(rows * columns for rows, columns in shapes)
    return {name: each * work.in_matmuls / timed for name, each in seconds.items()}


def _timed_weight(kernel: MatmulKernel, normal: Callable[..., Tensor], rows: int, columns: int) -> QuantizedWeight:
    """Real values, since a card that multiplies zeros draws less power and runs faster."""
    if kernel.dtype == NVFP4:
        return weight_for(kernel, normal(rows, columns, dtype=torch.bfloat16) / 64)
    some = weight_for(kernel, normal(DISTINCT_ROWS, columns) / 64)
    qdata, scale = (t.repeat(-(-rows // DISTINCT_ROWS), 1)[:rows] for t in some[:2] if t is not None)
    return some._replace(qdata=qdata, scale=scale)


def _layer(kernel: MatmulKernel, weight: QuantizedWeight, bias: Tensor, after_gelu: bool, x: Tensor) -> Tensor:
    tokens = quantize_tokens(kernel, x, weight, x.dtype, token_rotation(x.device, x.dtype), after_gelu)
    return linear(kernel, tokens, weight, bias, x.dtype)


def _unscaled_layer(kernel: MatmulKernel, weight: QuantizedWeight, _: Tensor, after_gelu: bool, x: Tensor) -> Tensor:
    assert kernel.multiply is not None
    tokens = quantize_tokens(kernel, x, weight, x.dtype, token_rotation(x.device, x.dtype), after_gelu)
    return kernel.multiply(tokens.values, weight.qdata, x.dtype)[0]
