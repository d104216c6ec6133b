"""The kernels compile for the cards that users have, to the instructions that they are meant for. This needs no GPU."""

import re
from functools import partial

import pytest
import torch
import triton
from cases import cases

from harness import stress
from harness.assembly import assembled, built_for
from harness.cards import CARDS
from harness.cubins import build_in
from harness.environment import NEWEST, OLDER_TRITONS, pins_in
from harness.sparse_heads import random_lists
from wansprint.attention.backends import BACKENDS
from wansprint.compile.toolchain import TRITONS
from wansprint.kernels import eight_bit, tiles
from wansprint.kernels.convolution import Convolution
from wansprint.kernels.convolution_choice import WORST_ERROR, error_of_tile
from wansprint.kernels.gguf import LAYOUTS, random_blocks
from wansprint.kernels.int8 import reference_linear, reference_tokens
from wansprint.kernels.mask_estimation import ExactRows
from wansprint.kernels.matmul import TRITON_INT8, linear, quantize_tokens
from wansprint.kernels.quantize import FP8, ScaledRows
from wansprint.kernels.triton import convolution, int8, mask_estimation, portable, quantize
from wansprint.kernels.triton.gguf import decode_blocks
from wansprint.kernels.triton.launch import trial
from wansprint.kernels.triton.prepare import Pooled, prepare
from wansprint.kernels.triton.requantize import requantize
from wansprint.quant.format import CHANNEL_DTYPE
from wansprint.quant.fp8 import Fp8
from wansprint.quant.int8 import Int8
from wansprint.util.quality import relative_error

CAPABILITIES = [card.capability for card in CARDS.values()]
INT8_PRODUCT, ASYNCHRONOUS_COPY = "IMMA.16832.S8.S8.SAT", "LDGSTS.E.BYPASS.128"
SHARED_MEMORY = 99 * 1024
# The instruction of P @ V, and the first card that has it.
VARIANTS = {
    "WITHOUT_FP8": ("HMMA.16816.F16", 86),
    "ALL_INT8": (INT8_PRODUCT, 86),
    "WITH_FP8": ("QMMA.16832.F32.E4M3.E4M3", 89),
    "FP8_FP16_ACC": ("QMMA.16832.F16.E4M3.E4M3", 89),
}
BUILDS = [(card, name) for card in CAPABILITIES for name in VARIANTS if card >= VARIANTS[name][1]]
NAMED_BUILDS = {f"{name} for {card}": (card, name) for card, name in BUILDS}
ONE_CARD_EACH = ["WITHOUT_FP8 for 86", "ALL_INT8 for 86", "WITH_FP8 for 89", "FP8_FP16_ACC for 120"]
X = torch.zeros(300, 256, dtype=torch.float16)
LAYER = [X.char(), X.char()[:256], X[:, :1].float(), X[:, :1].float(), X[0], X]
TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
IS_OLD = TRITON < (3, 6)
SHORT_ON_3_4 = r"ALL_INT8 for 8\d-|WITH_FP8 for 120|choose_blocks"
from_triton_3_6 = pytest.mark.skipif(IS_OLD, reason="WanSprint uses this kernel from Triton 3.6 on")


@pytest.fixture(scope="module", autouse=True)
def triton_on_windows(request):
    """Under --windows the kernels are built there. Their code is read here, with tools that triton-windows lacks."""
    if not request.config.getoption("--windows"):
        yield
        return
    windows = request.getfixturevalue("windows")
    windows.add_triton()
    with windows.running(windows.pack / "tests/harness/cubins.py") as builder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.assembly.build", partial(build_in, builder))
        yield


@pytest.fixture(autouse=True)
def shortfalls_of_triton_3_4(request):
    if TRITON == (3, 4) and re.search(SHORT_ON_3_4, request.node.name):
        request.applymarker(pytest.mark.xfail(raises=AssertionError, strict=True, reason="see docs/development.md"))


def variant_named(name):
    if IS_OLD and name == "FP8_FP16_ACC":
        pytest.skip(from_triton_3_6.kwargs["reason"])
    return getattr(eight_bit, name)


def fitting(launch, capability, spilled=0):
    """Within the shared memory that the card allows a program, and within its registers."""
    assembly = assembled(launch, capability)
    assert assembly.shared <= SHARED_MEMORY
    assert assembly.spilled <= spilled
    return assembly


def check_attention(launches, build, spilled):
    """From Triton 3.7 on, some builds spill more than they should. They are reported as expected failures."""
    capability, name = build
    assemblies = [assembled(launch, capability) for launch in launches]
    for assembly in assemblies:
        assert assembly.shared <= SHARED_MEMORY
        assert products(assembly.loop) == {INT8_PRODUCT, VARIANTS[name][0]}
        assert ASYNCHRONOUS_COPY in assembly.loop
    worst = max(assembly.spilled for assembly in assemblies)
    is_known = capability == 120 or name == "ALL_INT8" or (TRITON, build) == ((3, 7), (89, "WITH_FP8"))
    if worst > spilled and TRITON >= (3, 7) and is_known:
        share = max(assembly.spills_in_loop / len(assembly.loop) for assembly in assemblies)
        assert share < 0.03
        pytest.xfail(f"{worst} bytes are spilled, at a cost of {share:.1%} of the loop's instructions")
    assert worst <= spilled


def test_the_matrix_has_every_triton_that_a_supported_torch_brings():
    tested = {tuple(map(int, each.split(".")[:2])) for each in (*OLDER_TRITONS, pins_in(NEWEST)["triton"])}
    assert tested == set(TRITONS.values()), "Add to OLDER_TRITONS in harness/environment.py, or to TRITONS."


def products(instructions):
    return {name for name in instructions if "MMA" in name}


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("build", cases(NAMED_BUILDS, in_ci=ONE_CARD_EACH))
def test_attention_has_its_products_and_asynchronous_copies_in_every_tile_shape(build, dtype):
    capability, name = build
    variant, x = variant_named(name), X.to(dtype)
    operands, preparation = prepare(x, x, x, 2, variant)
    fitting(preparation, capability)
    shapes = tiles.attention_tiles(capability, variant)
    check_attention([portable.launch(operands, x, variant, tile) for tile in shapes], build, spilled=0)


@pytest.mark.parametrize("build", cases(NAMED_BUILDS, in_ci=["ALL_INT8 for 86"]))
def test_sparse_attention_has_the_same_instructions_and_spills_little(build):
    capability, name = build
    variant, lists = variant_named(name), random_lists(len(X), [1, 1], 128)
    operands, preparation = prepare(X, X, X, 2, variant, Pooled(lists, torch.zeros(2, 2, 24, 128)))
    fitting(preparation, capability)
    shapes = tiles.attention_tiles(capability, variant)
    check_attention([portable.launch(operands, X, variant, tile, lists) for tile in shapes], build, spilled=128)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_that_choose_blocks_fit(capability, dtype):
    x, orders, lists = X.to(dtype), torch.zeros(3, 2, len(X), dtype=torch.long), torch.zeros(3, 2, 128, 3).short()
    centres, fit = mask_estimation.centres(x, x, orders)
    exact, channels = ExactRows(x[:128], x[:128], x, torch.zeros(2, 128)), torch.zeros(256)
    missed, miss = mask_estimation.pooling_residuals(x, x, channels, channels, orders, exact, 2)
    _, rank = mask_estimation.ranked_tiles(torch.zeros(3, 2, 24, 24).bfloat16(), 32_760, 128, 1)
    others = (
        mask_estimation.nearest_centres(x, x, *centres),
        mask_estimation.mean_pool(x, x, orders, orders),
        mask_estimation.squared_errors(x.float(), missed, lists, 0),
        mask_estimation.outlier_scores(x, orders[0], channels),
        mask_estimation.distances_from_seeds(x, orders[0], channels),
    )
    for launch in (fit, miss, rank, *(launch for _, launch in others)):
        fitting(launch, capability, spilled=0 if dtype == torch.float16 else 128)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_int8_layer_has_its_product_and_asynchronous_copies_in_every_tile_shape(capability):
    for columns, gelu in ((5120, False), (13824, True)):
        centre = None if gelu else torch.ones(columns, dtype=CHANNEL_DTYPE)
        _, rounding = quantize.quantize_tokens(
            X.new_zeros(2, columns), torch.ones(columns, dtype=CHANNEL_DTYPE), gelu, centre
        )
        assert "HMMA" in fitting(rounding, capability).code
    for tile in tiles.MATMUL_TILES:
        loop = fitting(int8.launch(LAYER, tile, capability), capability).loop
        assert len(loop) - loop.count("NOP") < 2.5 * loop.count(INT8_PRODUCT)
        assert products(loop) == {INT8_PRODUCT}
        assert ASYNCHRONOUS_COPY in loop
        assert not any(name.startswith("STG") for name in loop)


@pytest.mark.parametrize(("capability", "format"), [(86, Int8()), (89, Fp8()), (120, Int8()), (120, Fp8())], ids=str)
def test_the_kernel_that_fuses_and_rounds_fits_for_the_widest_layer(capability, format):
    stochastic = torch.tensor(True) if format == Fp8() else None
    for columns, centred in ((13824, False), (5120, True)):
        source, parts = torch.zeros(2, columns).to(FP8), format.empty((2, columns), "cpu", centred).parts
        fitting(requantize(source, source.float(), 0.5, parts, stochastic, seed=7), capability)


@pytest.mark.parametrize("kind", cases(list(LAYOUTS), in_ci=["Q5_K"]))
def test_decoding_gguf_builds(kind):
    _, launch = decode_blocks(random_blocks(LAYOUTS[kind], 16), LAYOUTS[kind], True)
    assert fitting(launch, 86).spilled == 0


@pytest.mark.long
def test_the_kernel_that_tries_triton_builds():
    assert "STG" in fitting(trial(torch.zeros(16)), 86).code


@from_triton_3_6
def test_the_hopper_kernels_have_its_own_products():
    from wansprint.kernels.triton import hopper, hopper_int8

    launches = hopper.launch(prepare(X, X, X, 2, eight_bit.HOPPER)[0], X), hopper_int8.launch(LAYER, 132)
    attention, layer = (assembled(launch, tiles.HOPPER) for launch in launches)
    assert max(attention.shared, layer.shared) <= 227 * 1024
    assert "IGMMA.64x128x32.S8.S8" in attention.code and "QGMMA.64x128x32.F32.E4M3.E4M3" in attention.code
    assert "IGMMA.64x128x32.S8.S8" in layer.code and layer.spilled == 0


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [86, 89])
def test_attention_as_built_for_an_older_card_is_right_on_this_one(capability):
    qkv = stress.stress_set("one channel 12 times the rest", 4099, 3, "cuda").half()
    variants = [getattr(eight_bit, name) for name, (_, lowest) in VARIANTS.items() if capability >= lowest]
    with built_for(capability):
        rows = [row for row in BACKENDS if row.arithmetic in variants and row.runs_on(qkv.device)]
        assert len(rows) == {86: 3, 89: 5}[capability]
        for row in rows:
            keys = tiles.attention_tiles(capability, row.arithmetic)[row.tile_index].keys
            expected = eight_bit.reference_attention(*qkv, 3, row.arithmetic, chunk=keys)
            assert relative_error(row.attend(*qkv, 3), expected) < 0.005, row.name
            lists = random_lists(4099, [2, 20, 33], row.block_rows, "cuda")
            expected = eight_bit.reference_attention(*qkv, 3, row.arithmetic, chunk=keys, indices=lists)
            assert relative_error(row.attend(*qkv, 3, indices=lists), expected) < 0.005, row.name


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", TRITON_INT8, ids=lambda kernel: kernel.name)
def test_the_int8_layer_as_built_for_an_rtx_30_is_right_on_this_one(kernel):
    x, weight = torch.randn(2, 2177, 1280, device="cuda", dtype=torch.float16)
    weight, bias = Int8().round(weight[:640] / 30), x[0, :640]
    with built_for(86):
        tokens = quantize_tokens(kernel, x, weight, x.dtype, after_gelu=True)
        y = linear(kernel, tokens, weight, bias, x.dtype)
    rounded, expected = ScaledRows(tokens.values, tokens.scale), reference_tokens(x, weight["smoothing"], True)
    assert relative_error(rounded.values * rounded.scale, expected.values * expected.scale) < 0.005
    assert (
        relative_error(y, reference_linear(rounded, ScaledRows(weight["weight"], weight["scale"]), bias, x.dtype))
        < 1e-4
    )


CONVOLUTIONS = {
    f"{tile} for {card}": (card, tile)
    for card in CAPABILITIES
    for outputs in tiles.CONVOLUTION_TILES
    for tile in tiles.convolution_tiles(card, 64, outputs)
}


@pytest.mark.parametrize("build", cases(CONVOLUTIONS, in_ci=["128x96x32 for 86", "64x192x32 for 120"]))
def test_a_convolution_has_its_products_and_asynchronous_copies(build):
    capability, tile = build
    frame = torch.zeros(4, 4, 64, dtype=torch.bfloat16)
    layer = Convolution.of(frame.new_zeros(tile.columns, 64, 3, 3), frame.new_zeros(tile.columns))
    _, launch = convolution.convolve([frame], layer.in_channel_blocks(tile.depth), -1, 4, None, None, True, tile)
    assembly = fitting(launch, capability, spilled=256)
    assert products(assembly.loop) == {"HMMA.16816.F32.BF16"}
    assert ASYNCHRONOUS_COPY in assembly.loop
    assert assembly.spills_in_loop == 0


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", tiles.CONVOLUTION_TILES)
def test_a_convolution_as_built_for_an_rtx_30_is_right_on_this_one(outputs):
    with built_for(86):
        for tile in tiles.convolution_tiles(86, 64, outputs):
            assert error_of_tile(tile, torch.device("cuda:0"), torch.bfloat16) < WORST_ERROR / 2, tile
