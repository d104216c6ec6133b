"""What `auto` chooses on cards that are not here, from timings that follow their makers' rates."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from studio import mentions

from harness.cards import CARDS
from wansprint.attention import backends, choice, probes
from wansprint.attention.backends import AttentionSpec, Kind
from wansprint.attention.choice import AttentionPlan, choose_attention
from wansprint.attention.guard import GuardStats
from wansprint.kernels import matmul, tiles
from wansprint.kernels.select import WAN_14B, ProbeResult
from wansprint.quant import choice as matmul_choice
from wansprint.quant.choice import choose_matmul
from wansprint.quant.fp8 import Fp8
from wansprint.quant.int8 import Int8
from wansprint.util.codes import Code
from wansprint.util.errors import WanSprintError

GPU = torch.device("cuda", 0)
RTX_3090, RTX_4090, RTX_5090 = CARDS.values()
# As on Hopper.
EQUAL_RATES = replace(RTX_4090, fp8=RTX_4090.int8)


@pytest.fixture
def matmul_on(monkeypatch, tmp_path):
    """`slower` has factors on some kernels' times, by the start of their names. Each call is as after a restart."""
    monkeypatch.setenv("WANSPRINT_CACHE", str(tmp_path))

    def chosen(card, format="auto", triton=True, slower=None, broken=(), **more):
        def seconds(kernels, device, dtype, work, fused, *_):
            assert fused == triton
            factors = {"int_mm": 1.3, **({} if fused else {"int_mm": 2, "scaled_mm": 1.3}), **(slower or {})}
            factor = {k: next((f for start, f in factors.items() if k.name.startswith(start)), 1) for k in kernels}
            return {k.name: factor[k] * work.in_matmuls / card.matmul_rate(k) for k in kernels}

        def why_not(kernel, *_):
            chosen.probed.add(kernel)
            return None if card.matmul_rate(kernel) and kernel not in broken else "no such instruction"

        def failures(kernels, *_):
            return {kernel: why_not(kernel) for kernel in kernels}

        chosen.probed = set()
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: repr(card))
        monkeypatch.setattr(matmul_choice, "why_not", why_not)
        monkeypatch.setattr(tiles, "capability", lambda _: card.capability)
        monkeypatch.setattr(matmul_choice, "triton_works", lambda _: triton)
        monkeypatch.setattr(matmul_choice, "failures", failures)
        monkeypatch.setattr(matmul_choice, "matmul_seconds", seconds)
        return choose_matmul(format, GPU, torch.float16, **more)

    return chosen


@pytest.fixture
def attention_on(monkeypatch):
    """comfy-kitchen's kernel takes 1.1 times as long as its rate says, and no other library is there."""

    def chosen(card, triton=True, slower=None, mode="auto", broken=()):
        def probe(row, _):
            is_ours = row.arithmetic is not None and triton and row is not backends.HOPPER
            is_here = row.kernel or row is backends.KITCHEN_INT8 or is_ours
            lacks_fp8 = is_ours and row.arithmetic.values == torch.float8_e4m3fn and not card.fp8
            return ProbeResult(0.02, ran=True) if is_here and not lacks_fp8 else ProbeResult(failure="not here")

        def timings(rows, *_):
            factors = {backends.KITCHEN_INT8: 1.1, **(slower or {})}
            return {row.name: factors.get(row, 1) * WAN_14B.in_attention / card.attention_rate(row) for row in rows}

        monkeypatch.setattr(tiles, "capability", lambda _: card.capability)
        monkeypatch.setattr(choice.selector, "build_ahead", lambda *_: None)
        monkeypatch.setattr(choice, "probe", probe)
        monkeypatch.setattr(probes, "probe", probe)
        monkeypatch.setattr(
            choice, "probe_sparse", lambda row, *_: ProbeResult(failure="broken" if row in broken else None)
        )
        monkeypatch.setattr(choice, "timings", timings)
        return choose_attention(AttentionPlan.of(mode), AttentionSpec(GPU, torch.float16, 128), GuardStats()).backend

    return chosen


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_rtx_card_takes_int8_on_our_kernels_or_without_triton_on_comfy_kitchens(card, matmul_on, attention_on):
    found = matmul_on(card)
    assert (found.kernel, attention_on(card)) == (matmul.TRITON_INT8[0], backends.ALL_INT8)
    assert mentions(found.why, "INT8", "WanSprint's kernel") and mentions(found.timed, "256x128x64", "ms")
    assert matmul_on(card, triton=False).kernel is matmul.KITCHEN_INT8
    assert attention_on(card, triton=False) is backends.KITCHEN_INT8
    assert attention_on(card, mode="exact").kind is Kind.EXACT


def test_sparse_attention_takes_the_fastest_of_our_kernels_whose_sparse_form_works(attention_on):
    assert attention_on(RTX_4090, mode="sparse").name == backends.ALL_INT8.name
    broken = [backends.ALL_INT8, backends.ALL_INT8_3_STAGES]
    assert attention_on(RTX_4090, mode="sparse", broken=broken).name == backends.FP8_FP16_ACC.name
    with pytest.raises(WanSprintError, match="sparse attention cannot run: not here"):
        attention_on(RTX_4090, triton=False, mode="sparse")


def test_after_a_restart_only_the_winner_is_probed_and_another_wins_if_that_fails(matmul_on):
    winner = matmul_on(RTX_4090).kernel
    assert len(matmul_on.probed) > 3
    assert matmul_on(RTX_4090).kernel is winner and matmul_on.probed == {winner}
    assert matmul_on(RTX_4090, broken=[winner]).kernel is matmul.TRITON_INT8[1]
    assert matmul_on(RTX_4090).kernel is winner


def test_the_fastest_tile_shape_wins(matmul_on, attention_on):
    assert matmul_on(RTX_3090, slower={"triton_256x128x64": 0.9}).kernel is matmul.TRITON_INT8[1]
    assert attention_on(RTX_4090, slower={backends.ALL_INT8_3_STAGES: 0.94}) is backends.ALL_INT8_3_STAGES


def test_int8_stays_unless_fp8_makes_a_block_a_tenth_faster(matmul_on):
    """Matmuls take 37% of a block's time."""
    for factor, format in ((1.26, "int8"), (1.28, "fp8")):
        assert (
            matmul_on(EQUAL_RATES, slower={"triton": factor, "kitchen": 2}).kernel.dtype
            == {"int8": torch.int8, "fp8": torch.float8_e4m3fn}[format]
        )


def test_the_more_accurate_attention_wins_within_a_twentieth_of_a_blocks_time(attention_on):
    for factor, winner in ((0.93, backends.ALL_INT8), (0.92, backends.FP8_FP16_ACC)):
        assert attention_on(RTX_5090, slower={backends.FP8_FP16_ACC: factor}) is winner


def test_the_hosts_own_kernels_win_where_ours_are_slower(matmul_on, attention_on):
    assert matmul_on(RTX_4090, slower={"triton": 1.15}).kernel is matmul.KITCHEN_INT8
    ours = {row: 1.2 for row in backends.BACKENDS if row.arithmetic}
    assert attention_on(RTX_4090, slower=ours) is backends.KITCHEN_INT8


def test_stocks_formats_are_only_for_weights_that_are_yet_to_be_converted(matmul_on):
    assert matmul_on(RTX_3090, triton=False, converted_to=Int8()).kernel is matmul.INT_MM
    on_hopper = partial(matmul_on, EQUAL_RATES, slower={"kitchen_int8": 2, "triton": 2})
    assert on_hopper(triton=False).kernel is matmul.KITCHEN_FP8
    for settings in ({}, {"triton": False, "format": "fp8"}, {"triton": False, "converted_to": Fp8()}):
        assert on_hopper(**settings).kernel is matmul.SCALED_MM


def test_a_file_keeps_nvfp4_only_where_that_is_faster_and_auto_is_asked(matmul_on):
    kept = matmul_on(RTX_5090, has_nvfp4=True)
    assert (kept.keeps_nvfp4, kept.kernel) == (True, matmul.TRITON_INT8[0])
    assert not matmul_on(RTX_5090).keeps_nvfp4
    assert not matmul_on(RTX_5090, "int8", has_nvfp4=True).keeps_nvfp4
    assert not matmul_on(RTX_5090, slower={"kitchen_nvfp4": 1.9}, has_nvfp4=True).keeps_nvfp4
    assert not matmul_on(RTX_4090, has_nvfp4=True).keeps_nvfp4


def test_where_16_bits_are_fastest_auto_leaves_the_weights_and_int8_warns(matmul_on):
    card = replace(RTX_3090, capability=75, int8=RTX_3090.half / 2)
    assert [warning.code for warning in matmul_on(card).warnings(GPU)] == [Code.NOT_QUANTIZED]
    assert [warning.code for warning in matmul_on(card, "int8").warnings(GPU)] == [Code.INT8_NO_FASTER]
