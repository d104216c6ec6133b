"""The Attention node, through a real server."""

import itertools
import re

import pytest
from cases import cases
from studio import attention, compile_, eager, fuse, mentions, patch, quantize, stock

from harness.client import PromptError

pytestmark = pytest.mark.core

# 1170 tokens: longer than the probe, and no multiple of a tile.
SIZE = (240, 208, 21)
FAULTS = ["NaN in one place", "infinity in one place", "garbage in one head", "garbage in the last tile"]
CHAINS = {"stock blocks": [], "compiled blocks": [compile_()]}


def sabotage(fault, tokens, kind="8bit"):
    return stock("HarnessSabotage", kind=kind, fault=fault, tokens=tokens)


def fell_back(video):
    return tuple(map(int, re.search(r"fell back to exact \((\d+) of (\d+)\)", video.text("attention")).groups()))


def test_exact_takes_a_video_of_one_token(studio):
    size = (16, 16, 1)
    assert studio.sample([attention("exact")], size=size).distance(studio.sample([], size=size)) < 3 * studio.rounding


@pytest.mark.parametrize("chain", CHAINS)
def test_exact_is_stock_and_8bit_is_near_it_and_repeats_itself(studio, chain):
    settings = {"size": SIZE, "cfg": 3.0}
    reference = studio.sample([], **settings)
    exact, lossy, again = (studio.sample([*CHAINS[chain], attention(m)], **settings) for m in ("exact", "8bit", "8bit"))
    assert exact.distance(reference) < 3 * studio.rounding
    assert "Self-attention: exact, on " in exact.text("attention")
    assert 1e-5 < lossy.distance(exact) < 0.02
    assert again.distance(lossy) == 0
    assert "Self-attention: 8bit, on " in again.text("attention")
    [guard] = again.report("attention")["guard"]
    assert guard["heads"] > 0 == guard["recomputed"] and guard["worst_kept"] < 0.05
    assert fell_back(again) == (0, 2 * 2 * 3 * 2)  # steps, prompts, blocks, heads


def test_wiring_order_does_not_matter_and_other_branches_are_untouched(studio):
    plain = studio.sample([fuse("lightning"), quantize(), compile_()])
    steps = [attention("8bit"), fuse("lightning"), quantize(), compile_()]
    first, last = studio.sample(steps), studio.sample(steps[::-1])
    assert first.distance(last) == 0 < first.distance(plain)
    assert studio.sample([fuse("lightning"), quantize(), compile_()]).distance(plain) == 0


def test_a_tight_tolerance_gives_exact_attention(studio):
    video = studio.sample([attention("8bit", tolerance=1e-5)], size=SIZE)
    assert video.distance(studio.sample([], size=SIZE)) < studio.rounding
    assert fell_back(video) == (12, 12)
    assert "mode exact" in video.warnings("attention")


def test_auto_is_exact_on_a_cpu_and_says_why(cpu):
    video = cpu.sample([attention("auto")])
    assert video.distance(cpu.sample([])) < cpu.rounding
    assert [fact["kind"] for fact in video.report("attention")["attention"]] == ["exact"]
    assert mentions(video.text("attention"), "8-bit", "cpu")


@pytest.mark.gpu
def test_auto_shows_its_timings_and_is_8bit_only_on_long_videos(gpu):
    short, long = (gpu.sample([compile_(), attention("auto")], size=size) for size in (SIZE, (480, 320, 33)))
    print(long.text("attention"))
    assert "Timed here: " in long.text("attention")
    assert short.distance(gpu.sample([compile_()], size=SIZE)) == 0
    assert "Not used" not in short.text("attention")
    assert fell_back(long) == (0, 12)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_backend_that_is_wrong_at_once_is_refused(studio, fault):
    with pytest.raises(PromptError, match=r"Attention \(node attention\): 8bit attention cannot run.*wrong numbers"):
        studio.sample([attention("8bit"), sabotage(fault, tokens=1)], size=SIZE)


SABOTAGES = {", ".join(case): case for case in itertools.product(FAULTS, ["8bit", "exact"], CHAINS)}


# Every fifth has each fault once, and each kind on each chain.
@pytest.mark.parametrize("case", cases(SABOTAGES, in_ci=list(SABOTAGES)[::5]))
def test_a_backend_that_is_wrong_only_on_long_inputs_does_not_reach_the_latents(studio, case):
    fault, kind, chain = case
    video = studio.sample([*CHAINS[chain], attention(kind), sabotage(fault, 1000, kind)], size=SIZE)
    assert video.distance(studio.sample([], size=SIZE)) < (0.005 if kind == "8bit" else studio.rounding)
    assert fell_back(video) == (12 if "last tile" in fault else 6, 12)
    assert ("NaN" in video.warnings("attention")) == ("one place" in fault)


def test_it_reaches_blocks_that_run_on_stock_code(studio):
    video = studio.sample([compile_(), attention("8bit"), patch("halve ffn")], size=SIZE)
    assert 1e-5 < video.distance(studio.sample([patch("halve ffn")], size=SIZE)) < 0.02
    assert fell_back(video) == (0, 12)


@pytest.mark.parametrize("blocks", cases({"eager": eager(), "compiled": compile_()}, in_ci=["eager"]))
def test_another_nodes_override_runs_on_top_of_it(studio, blocks):
    reference = studio.sample([patch("halve attention")])
    for chain in ([patch("halve attention"), attention("exact")], [attention("exact"), patch("halve attention")]):
        video = studio.sample([blocks, *chain])
        assert video.distance(reference) < studio.rounding
        assert fell_back(video) == (0, 12)


def test_it_says_so_when_another_node_takes_attention_away(cpu):
    video = cpu.sample([attention("8bit"), patch("own attention")])
    assert video.distance(cpu.sample([])) < cpu.rounding
    assert "Not used: another node's patch" in video.text("attention")


def test_two_nodes_must_agree(cpu):
    agreeing = [attention("8bit"), attention("8bit", node="second", tolerance=0.05)]
    assert fell_back(cpu.sample(agreeing, size=SIZE)) == (0, 12)
    with pytest.raises(PromptError, match=r"has passed WanSprint Attention \(node attention\) with other settings"):
        cpu.sample([attention("8bit"), attention("exact", node="second")])


def test_sparse_has_its_own_tolerance_and_auto_never_takes_it(with_libraries):
    text = with_libraries.sample([attention("sparse")]).text("attention")
    assert "tolerance 0.1" in text
    text = with_libraries.sample([attention("auto", tolerance=1.0)], size=SIZE).text("attention")
    assert "sol_attn" not in text and "skipped" not in text
