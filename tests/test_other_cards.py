"""The kernels compile for the cards that users have, and fit their shared memory. This needs no GPU."""

from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import mangle_type

from harness import stress
from wansprint.kernels import eight_bit
from wansprint.kernels.quantize import FP8
from wansprint.kernels.triton import hopper, portable
from wansprint.kernels.triton.prepare import prepare
from wansprint.kernels.triton.requantize import requantize
from wansprint.util.quality import relative_error

# Compute capability, the KiB of shared memory that one program may have, the kernel, and the instruction of P @ V.
CARDS = {
    "RTX 30": (86, 99, portable, eight_bit.WITHOUT_FP8, "f16.f16.f16.f16"),
    "RTX 40": (89, 99, portable, eight_bit.WITH_FP8, "f32.e4m3.e4m3.f32"),
    "RTX 40 without FP8": (89, 99, portable, eight_bit.WITHOUT_FP8, "f16.f16.f16.f16"),
    "RTX 50": (120, 99, portable, eight_bit.WITH_FP8, "f32.e4m3.e4m3.f32"),
    "RTX 50 without FP8": (120, 99, portable, eight_bit.WITHOUT_FP8, "f16.f16.f16.f16"),
    "Hopper": (90, 227, hopper, eight_bit.HOPPER, "m64n128k32.f32.e4m3.e4m3"),
}


def compiled(launch, capability):
    kernel, arguments = launch.kernel, launch.arguments
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=True))
    constants = {
        name: value for name, value in zip(kernel.arg_names, arguments, strict=True) if value is None or name.isupper()
    }
    signature |= dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i, argument in enumerate(arguments) if torch.is_tensor(argument)}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch.options)


@pytest.mark.parametrize("card", CARDS)
def test_it_compiles_to_tensor_core_code_within_the_shared_memory(card):
    capability, kib, module, variant, product = CARDS[card]
    x = torch.zeros(300, 256, dtype=torch.float16)
    operands, preparation = prepare(x, x, x, 2, variant.values)
    kernels = [compiled(launch, capability) for launch in (preparation, module.launch(operands, x))]
    assert max(kernel.metadata.shared for kernel in kernels) <= kib * 1024
    assert product in kernels[1].asm["ptx"]
    assert "s32.s8.s8" in kernels[1].asm["ptx"]


@pytest.mark.parametrize(("capability", "dtype"), [(86, torch.int8), (89, FP8), (120, FP8)], ids=str)
def test_the_kernel_that_fuses_and_rounds_compiles_for_the_widest_layer(capability, dtype):
    source, on_grid = torch.zeros(2, 13824).to(FP8), torch.tensor(True) if dtype == FP8 else None
    _, launch = requantize(source, source.float(), 0.5, dtype, on_grid, seed=7)
    assert compiled(launch, capability).metadata.shared <= 99 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["RTX 30", "RTX 40"])
def test_the_code_that_triton_makes_for_an_older_card_is_right_on_this_one(card):
    capability, _, module, variant, _ = CARDS[card]
    q, k, v = stress.stress_set("one channel 12 times the rest", 4099, 3, "cuda").half()
    operands, preparation = prepare(q, k, v, 3, variant.values)
    out = torch.full_like(q, float("nan"))
    for launch in (preparation, module.launch(operands, out)):
        replace(launch, options={**launch.options, "arch": f"sm{capability}"}).run(q.device)
    assert relative_error(out, eight_bit.reference_attention(q, k, v, 3, variant)) < 0.01
