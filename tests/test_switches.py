"""ComfyUI's --fast options, and the global switches of torch that other packs set between two prompts."""

import itertools
from contextlib import contextmanager

import pytest
import torch
from cases import cases
from safetensors.torch import load_file, save_file
from studio import Graphs, attention, optimize, quantize, stock_lora

from harness import random_wan
from harness.client import PromptError
from harness.graph import Graph
from wansprint.kernels.eight_bit import natural_lse
from wansprint.util.quality import relative_error

SAME_BITS = ["autocast", "default device"]
# WanSprint sets a default dtype aside too, but ComfyUI's own sigmas follow it.
OTHERS = ["default dtype", "fp16 accumulation", "whole fp16 sums", "TF32", "medium precision", "cuDNN's benchmark"]
OTHERS += ["no cuDNN", "no cuDNN attention", "no flash attention", "deterministic", "strictly deterministic"]
IN_CI = ["autocast", "default dtype", "medium precision", "strictly deterministic"]
# Enough tokens for 8-bit attention on a card.
LARGE = (528, 496, 13)
STRENGTHS = (1 + step * 1e-12 for step in itertools.count())


@pytest.fixture(scope="module", autouse=True)
def fp16_lora(models):
    lora = random_wan.lightning(random_wan.TINY, 11, change=0.2)
    save_file({name: tensor.half() for name, tensor in lora.items()}, models / "loras/fp16.safetensors")


@contextmanager
def switched(studio, switch, probe):
    def turn(on):
        graph = Graph()
        graph.add("HarnessSetSwitch", switch=switch, on=on, probe=probe)
        studio.run(graph)

    turn(True)
    try:
        yield
    finally:
        turn(False)


def job(studio, *speed_ups):
    """Samples with an fp16 LoRA and decodes. The strength is new by less than fp32 holds, so all is fused again."""
    chain = [stock_lora("fp16", next(STRENGTHS)), *speed_ups]
    graph = studio.prompt(chain, size=(64, 48, 9) if "--cpu" in studio.flags else LARGE)
    vae = graph.add("VAELoader", vae_name="tiny_vae.safetensors")
    vae = graph.add("WanSprintVAE", vae=vae) if speed_ups else vae
    graph.add("HarnessSaveFrames", "frames", images=graph.add("VAEDecode", samples=["sampler", 0], vae=vae))
    result = studio.run(graph)
    return studio.video(result), load_file(result.output("frames")["path"][0])["frames"]


def balanced():
    return quantize(format="int8"), optimize(strict=True)


@pytest.mark.parametrize("switch", cases([*SAME_BITS, *OTHERS], in_ci=IN_CI))
def test_a_switch_that_is_set_between_two_prompts_costs_neither_the_video_nor_a_speed_up(studio, switch):
    if switch == "default device" and "--cpu" in studio.flags:
        pytest.skip("needs a card")
    (stock, _), (usual, usual_frames) = job(studio), job(studio, *balanced())
    for probe in (False, True):
        with switched(studio, switch, probe):
            video, frames = job(studio, *balanced())
        assert (video.codes, video.graphs("optimize").backend) == ([], "aoti")
        assert video.distance(stock) < 0.02
        assert relative_error(frames, usual_frames) < 0.03
        if switch in SAME_BITS:
            assert video.distance(usual) == 0 and torch.equal(frames, usual_frames)


@pytest.mark.parametrize(
    "switch", cases(["default dtype", "fp16 accumulation", "strictly deterministic"], in_ci=["default dtype"])
)
def test_sparse_attention_works_under_a_switch_too(studio, switch):
    usual, _ = job(studio, attention("sparse"))
    with switched(studio, switch, probe=True):
        video, _ = job(studio, attention("sparse"))
    assert video.codes == usual.codes and video.distance(usual) < 0.01


@pytest.mark.gpu
def test_every_fast_option_works_with_an_fp16_lora(gpu, restart, cache):
    stock, _ = job(gpu)
    job(gpu, *balanced())
    with restart(cache, ["--fast"]) as server:
        assert "Enabled fp16 accumulation" in server.log
        video, _ = job(server, *balanced())
        in_fp8, _ = job(server, quantize())
    assert (video.codes, video.graphs("optimize")) == ([], Graphs("aoti", cached=3))
    assert video.distance(stock) < 0.02 and in_fp8.distance(stock) < 0.06


@pytest.mark.gpu
def test_the_log_sum_exp_of_8_bit_attention_is_the_same_with_fp16_accumulation(monkeypatch):
    (q, k), log_sums = torch.randn(2, 300, 256, device="cuda").half() + 1, torch.randn(2, 300, device="cuda")
    usual = natural_lse(log_sums, q, k)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert relative_error(natural_lse(log_sums, q, k), usual) < 1e-5


def test_full_garbage_collections_are_put_off_only_while_a_prompt_with_our_nodes_runs(cpu):
    def threshold(graph, run):
        graph.add("HarnessGarbageThreshold", "threshold", run=run)
        return cpu.run(graph).output("threshold")["threshold"][0]

    usual = threshold(Graph(), 0)
    assert threshold(cpu.prompt([quantize()]), 1) > 1000 * usual
    with pytest.raises(PromptError):
        cpu.sample([quantize(keep_blocks="99")])
    assert threshold(Graph(), 2) == usual
