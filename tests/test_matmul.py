"""The 8-bit matmuls, and the choice between their kernels."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from studio import mentions

from harness import stress
from harness.one_block import OneBlock
from harness.random_wan import TINY
from wansprint.kernels.matmul import (
    INT8_EXPANDED,
    INT_MM,
    MATMUL_KERNELS,
    SCALED_MM,
    MatmulKernel,
    linear,
    quantize_tokens,
    why_not,
)
from wansprint.kernels.quantize import FP8, quantize_rows, rotated_rows, token_rotation
from wansprint.util.codes import Code
from wansprint.util.errors import WanSprintError
from wansprint.util.quality import relative_error
from wansprint.weights import formats
from wansprint.weights.formats import MatmulChoice, choose_matmul

pytestmark = pytest.mark.core


def multiply(kernel, x, weight):
    qdata = (quantize_rows if kernel.dtype == FP8 else rotated_rows)(weight)
    return linear(kernel, quantize_tokens(kernel, x, token_rotation(x.device, x.dtype)), qdata, None, x.dtype).float()


def random_weight(columns, device):
    return (torch.randn(128, columns, generator=torch.Generator().manual_seed(1)) * 0.02).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 200.0])
def test_it_is_right_for_every_token_whatever_the_others_hold(device, dtype, format, scale):
    x, weight = torch.randn(64, 5120, device=device) * scale, random_weight(5120, device)
    x[:, 7] *= 12
    x[1] *= min(1000, 1000 / scale)
    x[0] = weight[0] = 0
    y, reference = multiply(choose_matmul(format, device, dtype).kernel, x.to(dtype), weight), x @ weight.t()
    assert not y[0].any()
    assert not y[:, 0].any()
    assert ((y - reference)[1:].norm(dim=1) / reference[1:].norm(dim=1)).max() < (0.06 if format == "fp8" else 0.025)


@pytest.mark.parametrize("name", [*stress.NAMES, "one channel 1000 times the rest"])
def test_int8_is_no_worse_than_fp8_on_the_stress_sets(device, name):
    try:
        x = stress.stress_set(name if name in stress.NAMES else stress.NAMES[0], 200, 40, device).flatten(0, 1)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    x[:, 9] *= 1 if name in stress.NAMES else 1000
    weight, dtype = random_weight(x.shape[1], device), torch.float16 if device.type == "cuda" else torch.float32
    kernels = (choose_matmul(format, device, dtype).kernel for format in ("fp8", "int8"))
    fp8, int8 = (relative_error(multiply(kernel, x.to(dtype), weight), x @ weight.t()) for kernel in kernels)
    print(f"{name}: FP8 {fp8:.4f}, INT8 {int8:.4f}")
    assert int8 < fp8 < 0.045


@pytest.mark.parametrize("tokens", [1, 16, 17, 333])
def test_both_int8_kernels_give_the_same_numbers(device, tokens):
    x, weight = torch.randn(tokens, 256, device=device), random_weight(256, device)
    if cause := why_not(INT_MM, device, x.dtype):
        pytest.skip(cause)
    assert relative_error(multiply(INT_MM, x, weight), multiply(INT8_EXPANDED, x, weight)) < 1e-5


def no_such_kernel(*_):
    raise RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 8.9")


def garbage(x, weight, _):
    return torch.ones(len(x), len(weight), device=x.device), 1


def test_on_a_card_without_fp8_auto_takes_int8_and_fp8_says_why_not(device, monkeypatch):
    monkeypatch.setattr(formats, "kernels_for", lambda _: [replace(SCALED_MM, multiply=no_such_kernel), INT_MM])
    chosen = choose_matmul("auto", device, torch.float32)
    assert chosen.kernel is INT_MM
    assert mentions(chosen.why, "INT8", "compute capability >= 8.9")
    with pytest.raises(WanSprintError, match=r"(?s)FP8.*RTX 40.*auto"):
        choose_matmul("fp8", device, torch.float32)


def test_a_kernel_that_gives_garbage_is_passed_over(device, monkeypatch):
    broken = [replace(kernel, multiply=garbage) for kernel in (SCALED_MM, INT_MM)]
    monkeypatch.setattr(formats, "kernels_for", lambda _: [*broken, INT8_EXPANDED])
    assert choose_matmul("int8", device, torch.float32).kernel is INT8_EXPANDED
    monkeypatch.setattr(formats, "kernels_for", lambda _: broken)
    chosen = choose_matmul("auto", device, torch.float32)
    assert chosen.kernel is None
    assert chosen.why.count("gives wrong numbers") == 2
    assert chosen.warnings(device) == [(Code.NOT_QUANTIZED, chosen.why)]


def test_int8_that_saves_no_time_is_a_warning_only_on_a_card():
    card, cpu = torch.device("cuda", 0), torch.device("cpu")
    [warning] = MatmulChoice(INT8_EXPANDED, "").warnings(card)
    assert mentions(warning.text, "INT8", "no time")
    assert MatmulChoice(INT8_EXPANDED, "").warnings(cpu) == MatmulChoice(INT_MM, "").warnings(card) == []


def test_sizes_that_a_format_cannot_take_are_refused(device):
    assert choose_matmul("auto", device, torch.float32, frozenset({256, 80})).kernel.format == "fp8"
    with pytest.raises(WanSprintError, match="INT8 needs layers whose sizes are multiples of 128"):
        choose_matmul("int8", device, torch.float32, frozenset({256, 80}))


def test_a_kernel_may_apply_the_scales_and_the_bias_itself(monkeypatch):
    def scaled(x, weight, bias, dtype, bias_factor=1):
        return (x.dense(torch.float32) @ weight.dense(torch.float32).t() + bias_factor * bias).to(dtype)

    cpu, kernel = torch.device("cpu"), MatmulKernel("scaled", torch.int8, "a test's kernel", scaled_multiply=scaled)
    assert why_not(kernel, cpu, torch.float32) is None
    forgets_the_bias = replace(kernel, scaled_multiply=partial(scaled, bias_factor=0))
    assert "wrong numbers" in why_not(forgets_the_bias, cpu, torch.float32)

    monkeypatch.setitem(MATMUL_KERNELS, kernel.name, kernel)
    usual = OneBlock.random(TINY, torch.float32, "cpu").quantized("int8")
    inputs = usual.inputs(40)
    ours, theirs = (each.runner(None)(each.weights, *inputs) for each in (replace(usual, kernel_name="scaled"), usual))
    assert 0 < relative_error(ours, theirs) < 0.005
