"""The Triton kernels against their PyTorch references, in Triton's interpreter. This needs no GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton", minversion="3.6")

import interpreter

from harness import stress
from harness.sparse_heads import NAMES, heads_that_attend_to, random_lists
from wansprint.attention.context import TokenLayout
from wansprint.kernels import eight_bit, gguf, mask_estimation, tiles
from wansprint.kernels.convolution import Convolution, reference_convolve
from wansprint.kernels.int8 import reference_linear, reference_tokens
from wansprint.kernels.quantize import FP8, fp8_rows, rotated_rows
from wansprint.kernels.sdpa import attend_in_pieces
from wansprint.quant.format import CHANNEL_DTYPE
from wansprint.quant.fp8 import Fp8
from wansprint.quant.int8 import Int8
from wansprint.util.quality import relative_error

VARIANTS = {name: getattr(eight_bit, name) for name in ("WITHOUT_FP8", "ALL_INT8", "WITH_FP8", "FP8_FP16_ACC")}


@pytest.fixture(scope="module")
def run():
    """Calls a function of `interpreter` in a process of its own: Triton reads the variable when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), interpreter.start) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def weight_and_change(columns, size):
    weight, change = torch.randn(2, 16, columns, generator=torch.Generator().manual_seed(0)) * 60
    return weight, size * change


def dense(rows):
    return rows[0].float() * rows[1]


@pytest.mark.parametrize("format", [Fp8(), Int8()], ids=str)
@pytest.mark.parametrize("source_dtype", [FP8, torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("columns", "changed"), [(128, False), (2176, True)])
def test_requantize_rounds_the_sum_as_pytorch_does(run, format, source_dtype, columns, changed):
    weight, change = weight_and_change(columns, 0.3 * changed)
    weight[0] = change[0] = 0
    source = weight.to(source_dtype)
    given = {} if format == Fp8() else {"smoothing": torch.linspace(0.1, 1, columns)}
    given |= {"centre": torch.linspace(-3, 5, columns).to(CHANNEL_DTYPE)} if changed else {}
    result = run(interpreter.requantized, format, source, change if changed else None, 0.5, given)
    total = 0.5 * (source.float() + change)
    assert not changed or relative_error(result["offset"], total @ given["centre"].float()) < 1e-5
    assert torch.equal(result["sample"], total.half())
    expected = fp8_rows(total) if format == Fp8() else rotated_rows(total / given["smoothing"])
    assert all(torch.equal(result[name], given[name]) for name in given)
    assert relative_error(dense([result["weight"], result["scale"]]), dense(expected)) < 0.01
    assert not result["weight"][0].float().any()


def test_requantize_keeps_a_small_change_by_rounding_at_random_on_the_old_grid(run):
    weight, change = weight_and_change(8192, 0.005)
    source = weight.to(FP8)
    first, again, other = (
        Fp8().dequantize(run(interpreter.requantized, Fp8(), source, change, 1.0, {}, torch.tensor(True), seed))
        for seed in (2, 2, 1 << 30)
    )
    assert float(((first - source.float()) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.05)
    assert (first == source.float()).float().mean() > 0.7
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("format", [Fp8(), Int8()], ids=str)
def test_requantize_does_not_round_a_nan_away(run, format):
    source = weight_and_change(256, 0)[0].to(FP8)
    source.view(torch.uint8)[3, 5] = 0x7F
    given = {} if format == Fp8() else {"smoothing": torch.ones(256)}
    scales = run(interpreter.requantized, format, source, None, 1.0, given)["scale"]
    assert scales.isnan().flatten().nonzero().tolist() == [[3]]


@pytest.mark.parametrize("kind", gguf.LAYOUTS)
def test_gguf_blocks_decode_to_the_values_of_ggufs_own_library(run, kind):
    library = pytest.importorskip("gguf")
    blocks = gguf.random_blocks(gguf.LAYOUTS[kind], 67)
    expected = torch.from_numpy(library.dequantize(blocks.numpy(), library.GGMLQuantizationType[kind])).flatten()
    exact, rounded = (run(interpreter.decoded_blocks, blocks, gguf.LAYOUTS[kind], each) for each in (False, True))
    assert torch.equal(exact, expected)
    assert torch.equal(rounded, rounded.half().float()) and 0 < relative_error(rounded, expected) < 1e-3


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_prepare_centres_rotates_and_rounds_each_head_and_pads_it_with_zeros(run, variant):
    q, k, v = (stress.stress_set("an offset on all keys, RMS 40", 200, 2, "cpu") + 1).half()
    q[:, 3], k[:, 3] = 8 * q[:, 3], k[:, 3] / 8
    operands, factors = run(interpreter.prepared, q, k, v, 2, variant), eight_bit.smoothing_scales(q, k)
    assert factors[3] < factors.median() / 4

    def tiles(x):
        return F.pad(x, (0, 0, 0, 56)).view(256, 2, 128).transpose(0, 1).reshape(4, 128, 128)

    q, k, v, rotation = q.float(), k.float(), v.float(), eight_bit.rotation(q.device).float()
    k_scales, v_octaves = operands.tile_scales.T[..., None, None]
    queries = operands.q * operands.q_scales[:, None] / eight_bit.LOGIT_SCALE
    assert relative_error(queries.view(4, 128, 128), tiles(q * factors) @ rotation) < 0.01
    assert relative_error(operands.k.view(4, 128, 128) * k_scales, tiles((k - k.mean(0)) / factors) @ rotation) < 0.015
    values = operands.v.float().view(4, 128, 128).mT * v_octaves.exp2()
    if variant.values.itemsize == 1:  # back from the order of an 8-bit operand
        values = values.reshape(4, 8, 4, 2, 2, 128).transpose(2, 3).reshape(4, 128, 128)
    assert relative_error(operands.v_std, v.std(0, correction=0)) < 1e-3
    limit = {FP8: 0.03, torch.int8: 0.012, torch.float16: 5e-4}[variant.values]
    assert relative_error(values, tiles((v - v.mean(0)) / operands.v_std)) < limit


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.float16), (128, torch.bfloat16), (257, torch.float16)], ids=str
)
def test_the_portable_kernel_matches_its_variant_in_every_row(run, variant, tokens, dtype):
    qkv = stress.stress_set("logits of deviation 4", tokens, 2, "cpu").to(dtype)
    for tile in tiles.attention_tiles(tiles.ADA, variant):
        out = run(interpreter.attended, *qkv, 2, variant, tile)
        expected = eight_bit.reference_attention(*qkv, 2, variant, chunk=tile.keys).float()
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("columns", "gelu"), [(128, False), (384, True), (1280, False), (1280, True)])
def test_tokens_are_rotated_and_rounded_as_pytorch_does(run, dtype, columns, gelu):
    x = torch.randn(5, columns, generator=torch.Generator().manual_seed(0))
    x[1], x[2], x[3], x[4, 7] = 0, 1e-3 * x[2], 60_000, float("nan")
    factors = torch.linspace(0.1, 1, columns)
    result = dense(run(interpreter.quantized_tokens, x.to(dtype), factors, gelu))
    expected = dense(reference_tokens(x.to(dtype), factors, gelu))
    assert all(relative_error(result[row], expected[row]) < 0.012 for row in (0, 2, 3))
    assert not result[1].any()
    assert result[4].isnan().all()
    arguments = (x[:1] + 9).to(dtype), factors, gelu, torch.linspace(8.5, 9.5, columns).to(CHANNEL_DTYPE)
    centred, expected = run(interpreter.quantized_tokens, *arguments), reference_tokens(*arguments)
    assert relative_error(dense(centred), dense(expected)) < 0.012


@pytest.mark.parametrize(
    ("tile", "card"),
    [*((tile, tiles.ADA) for tile in tiles.MATMUL_TILES), (tiles.HOPPER_MATMUL_TILE, tiles.HOPPER)],
    ids=str,
)
@pytest.mark.parametrize(("tokens", "has_bias"), [(1, False), (2200, True)])
def test_the_int8_matmul_gives_its_references_numbers_up_to_every_edge(run, tile, card, tokens, has_bias):
    x, weight = (rotated_rows(torch.randn(rows, 256)) for rows in (tokens, 384))
    arguments = x, weight, torch.randn(384) if has_bias else None, torch.float32
    assert torch.equal(run(interpreter.multiplied, *arguments, tile, card), reference_linear(*arguments))


@pytest.mark.parametrize(("name", "tokens"), [("ALL_INT8", 385), ("WITHOUT_FP8", 500), ("WITHOUT_FP8", 430)])
def test_the_portable_kernel_walks_its_lists_as_the_reference_does(run, name, tokens):
    qkv = (stress.stress_set("logits of deviation 4", tokens, 3, "cpu") + 1).half()
    lists, tile = random_lists(tokens, [1, 2, 4], 128), tiles.attention_tiles(tiles.ADA, VARIANTS[name])[0]
    out = run(interpreter.attended, *qkv, 3, VARIANTS[name], tile, lists)
    expected = eight_bit.reference_attention(*qkv, 3, VARIANTS[name], chunk=tile.keys, indices=lists).float()
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


def test_the_kernels_that_choose_blocks_match_their_references(run):
    q, k, v = heads_that_attend_to(NAMES[:2], TokenLayout((4, 10, 30))).half()
    orders, generator = torch.stack(random_lists(1200, [1, 1], 128)[:2]), torch.Generator().manual_seed(0)
    orders[0] = torch.arange(1200)

    def both(name, *arguments):
        return run(interpreter.estimated, name, *arguments), getattr(mask_estimation, name)(*arguments)

    directions = torch.randn(2, 2, 64, 128, generator=generator).bfloat16()
    assert torch.eq(*both("nearest_centres", q, k, directions, directions[..., 0].float())).float().mean() > 0.98
    assert relative_error(*both("mean_pool", k, v, orders, orders.flip(0))) < 1e-6
    logits = torch.randn(1, 2, 24, 24, generator=generator).bfloat16()
    assert all(map(torch.equal, *both("ranked_tiles", logits, 1200, 192, 2)))

    weights = torch.rand(256, generator=generator) + 0.5
    assert all(
        relative_error(*pair) < 1e-4 for pair in zip(*both("outlier_scores", q, orders[1], weights), strict=True)
    )
    assert relative_error(*both("distances_from_seeds", q, orders[1, :, : mask_estimation.SEEDS], weights)) < 0.01

    rows, lse = torch.arange(128), torch.empty(1, 128)
    q, k, v = (t[:640, :128] for t in (q, k, v + 5))
    exact = mask_estimation.ExactRows(rows, q[:128], attend_in_pieces(q[:128], k, v, 1, lse), lse)
    lists, orders = random_lists(640, [1], 5).tiles[None], random_lists(640, [1], 128).key_order[None]
    mean, weights = exact.out.float().mean(0), weights[:128]
    rounded, missed = both("pooling_residuals", k, v, mean, weights, orders, exact, 4)
    actual = run(interpreter.estimated, "squared_errors", (exact.out - mean) * weights, rounded, lists, 0.35)
    expected = mask_estimation.squared_errors((exact.out - mean) * weights, missed, lists, 0.35)
    assert torch.allclose(actual.sum(2), expected.sum(2), rtol=0.03)


@pytest.mark.long
def test_the_kernel_that_fits_centres_finds_those_of_its_reference(run):
    q, k, _ = heads_that_attend_to(NAMES[2:3], TokenLayout((4, 10, 30))).half() + 3
    arguments = q, k, torch.arange(mask_estimation.FITTED_TOKENS)
    actual, expected = (
        mask_estimation.nearest_centres(q, k, *found).float()
        for found in (run(interpreter.estimated, "centres", *arguments), mask_estimation.centres(*arguments))
    )
    assert (actual == expected).float().mean() > 0.7 and (actual - expected).abs().mean() < 1
    assert len(expected.unique()) == mask_estimation.CLUSTERS


# The kernel's shape, its stride and scale, the frames that exist, and the first tap's row with the number of rows.
CONVOLUTIONS = {
    "causal": ((3, 3, 3), 1, 1, 3, -1, 10),
    "the second frame, in a strip": ((3, 3, 3), 1, 1, 2, 0, 8),
    "in time": ((3, 1, 1), 1, 1, 3, 0, 10),
    "halving": ((3, 3), 2, 1, 1, 0, 5),
    "doubling": ((3, 3), 1, 2, 1, -1, 10),
    "doubling, in a strip": ((3, 3), 1, 2, 1, 0, 8),
}


@pytest.mark.parametrize(
    ("name", "outputs"), [*((name, 96) for name in CONVOLUTIONS), ("causal", 3), ("in time", 384), ("causal", 256)]
)
def test_a_convolution_gives_its_references_result(run, name, outputs):
    taps, stride, scale, count, top, rows = CONVOLUTIONS[name]
    generator = torch.Generator().manual_seed(0)
    shapes = ((outputs, 64, *taps), (outputs,), (count, 10, 14, 64), (rows * scale, 14 // stride * scale, outputs))
    weight, bias, frames, residual = (torch.randn(shape, generator=generator) for shape in shapes)
    tile = tiles.convolution_tiles(tiles.HOPPER, 64, outputs)[0]
    if outputs == 256:  # the one shape that is cut in halves
        [tile] = [each for each in tiles.convolution_tiles(tiles.ADA, 64, outputs) if each.in_halves]
    layer, gamma = Convolution.of(weight / 32, bias, stride, scale), bias if outputs <= tile.columns else None
    keeps_raw = scale == 1 or gamma is None
    arguments = (
        frames.unbind(),
        layer.in_channel_blocks(tile.depth),
        top,
        rows,
        residual if stride == 1 else None,
        gamma,
        keeps_raw,
    )
    results = run(interpreter.convolved, *arguments, tile)
    for ours, expected in zip(results, reference_convolve(*arguments), strict=True):
        assert ours is expected is None or relative_error(ours, expected) < 1e-5
