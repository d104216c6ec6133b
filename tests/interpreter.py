"""Runs our kernels in Triton's interpreter. It is for a child process that started with TRITON_INTERPRET=1."""

import builtins

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from wansprint.kernels.triton import convolution, gguf, int8, mask_estimation, portable
from wansprint.kernels.triton.prepare import Pooled, in_operand_order, prepare
from wansprint.kernels.triton.quantize import quantize_tokens, to_int8
from wansprint.kernels.triton.requantize import requantize

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


def start():
    """Mends what the interpreter of Triton 3.6 does otherwise than a card."""
    inexact_dot, patch_all_but_index = interpreter.InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        patch_all_but_index(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def dot(builder, a, b, *rest):
        a, b = (builder.cast_impl(x, tl.float32) if x.dtype == tl.bfloat16 else x for x in (a, b))
        return inexact_dot(builder, a, b, *rest)

    interpreter.InterpreterBuilder.create_dot = dot  # it multiplies bf16's bits as integers
    interpreter.InterpreterBuilder.create_si_to_fp = _to_float  # it writes an integer's value as bf16's bits
    interpreter._convert_float = _convert  # it truncates to bf16, and misrounds to FP8
    tl.constexpr.__rlshift__ = lambda bits, number: tl.constexpr(number << bits.value)  # only the compiler has it
    interpreter.ReduceOps.generic_reduce = _reduce  # it takes one value at a time
    interpreter._patch_lang_tensor = patch_tensor  # with numpy 2.4 it cannot read a run-time bound
    portable.range = convolution.range = int8.range = mask_estimation.range = _range  # its counter would be no tensor
    portable.int8_and_sums = triton.jit(_int8_and_sums)  # it runs no assembly


def _to_float(builder, integers, dtype):
    return builder.cast_impl(builder.cast_impl(integers, tl.float32), dtype)


def _reduce(reduction, inputs):
    """Our maximum that keeps NaN, or the exclusive or of `tl.sort`."""
    is_xor = "xor" in reduction.combine_fn.fn.__name__
    return reduction.min_max(inputs[0], numpy.bitwise_xor.reduce if is_xor else numpy.max)


def _range(first, last=None, step=1):
    first, last = (0, first) if last is None else (first, last)
    return (0 * last + i for i in builtins.range(*(getattr(x, "value", x) for x in (first, last, step))))


def _int8_and_sums(p):
    return to_int8(in_operand_order(p)), tl.sum(p, 1, keep_dims=True)


def _convert(data, source, target, _):
    values = torch.from_numpy(numpy.array(data, order="C")).view(DTYPES[source.name]).to(DTYPES[target.name])
    return values.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[values.itemsize]).numpy()


def _run(launch):
    with numpy.errstate(all="ignore"):  # the kernels count on infinities and on integers that wrap
        launch.kernel[launch.grid](*launch.arguments)


def prepared(q, k, v, heads, variant, indices=None):
    operands, launch = prepare(q, k, v, heads, variant, indices and Pooled.of(k, v, indices))
    _run(launch)
    return operands


def attended(q, k, v, heads, variant, tile, indices=None):
    out = torch.full_like(q, float("nan"))
    _run(portable.launch(prepared(q, k, v, heads, variant, indices), out, variant, tile, indices))
    return out


def estimated(name, *arguments):
    result, launch = getattr(mask_estimation, name)(*arguments)
    _run(launch)
    return result


def quantized_tokens(*arguments):
    result, launch = quantize_tokens(*arguments)
    _run(launch)
    return result


def multiplied(x, weight, bias, dtype, tile, card):
    out = torch.full((len(x.values), len(weight.values)), float("nan"), dtype=dtype)
    _run(int8.launch([x.values, weight.values, x.scale, weight.scale, bias, out], tile, card))
    return out


def convolved(*arguments):
    result, launch = convolution.convolve(*arguments)
    _run(launch)
    return result


def requantized(format, source, change, source_scale, given, *rounding):
    """`given` has the tensors that the kernel only reads."""
    parts = {**format.empty(source.shape, "cpu", "centre" in given).parts, **given}
    _run(requantize(source, change, source_scale, parts, *rounding))
    return parts


def decoded_blocks(*arguments):
    values, launch = gguf.decode_blocks(*arguments)
    _run(launch)
    return values
