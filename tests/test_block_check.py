"""The check of 8-bit blocks in a sampling's first step, and what each host does with a block that fails it."""

from dataclasses import replace

import pytest
import torch
from pipelines import bare
from studio import fuse, mentions, optimize, patch, quantize

import wansprint
from harness.one_block import OneBlock
from harness.random_wan import TINY
from harness.small_wan.files import model_name
from wansprint.attention import guard
from wansprint.attention.backends import ignoring_context
from wansprint.engine import runner
from wansprint.engine.block_check import OutOfLine
from wansprint.engine.runner import ModelCall
from wansprint.engine.sampling import SamplingState
from wansprint.kernels.sdpa import attend
from wansprint.util.devices import Awaited
from wansprint.util.quality import relative_error

INT8 = {"quantize": "int8", "compile": None, "attention": None, "device": "cpu"}
BAD = {"model": model_name("bad_layer").removesuffix(".safetensors"), "size": (128, 96, 9)}


@pytest.mark.parametrize(("format", "usual"), [("int8", 0.02), ("fp8", 0.07)])
def test_it_finds_a_formats_usual_error_in_a_random_block_and_changes_nothing(device, format, usual):
    plain = OneBlock.random(TINY, torch.float32 if device.type == "cpu" else torch.float16, str(device))
    block, inputs, call = plain.quantized(format), plain.inputs(700), ModelCall(sampling=SamplingState())
    with torch.inference_mode():
        result = block.runner(None).run(call, 0, lambda: block.weights, *inputs)
        assert torch.equal(result, block.runner(None)(block.weights, *inputs))
    assert call.sampling.block_errors[0] == pytest.approx(usual, rel=0.5)


def test_it_is_launched_once_while_the_guard_would_wait_for_attention(monkeypatch):
    def logged(name, function):
        return lambda *arguments, **named: order.append(name) or function(*arguments, **named)

    order, block = [], OneBlock.random(TINY, torch.float32, "cpu").quantized("int8")
    monkeypatch.setattr(runner, "block_error", logged("check", runner.block_error))
    monkeypatch.setattr(Awaited, "result", logged("wait", Awaited.result))
    attention = guard.Guard(logged("attend", ignoring_context(attend)), attend, attend, 0.05, guard.GuardStats())
    guarded, call = replace(block.runner(None), self_attention=attention), ModelCall(sampling=SamplingState())
    with torch.inference_mode():
        guarded.run(call, 0, lambda: block.weights, *block.inputs(100, batch=2))
    assert order == ["attend", "check", "wait", "attend", "wait", "wait"]


@pytest.mark.parametrize("size", [300, 3000, 30_000])
@pytest.mark.parametrize(("layer", "bias"), [("ffn.2", "ffn.0.bias"), ("cross_attn.o", "cross_attn.v.bias")])
def test_two_huge_channels_that_cancel_are_out_of_line_also_where_they_flush_all_others_to_zero(
    device, layer, bias, size
):
    plain = OneBlock.random(TINY, torch.float32, str(device))
    plain.weights[bias][:2], plain.weights[f"{layer}.weight"][:, 1] = size, -plain.weights[f"{layer}.weight"][:, 0]
    block = plain.quantized("int8")
    with torch.inference_mode(), pytest.raises(OutOfLine):
        block.runner(None).run(ModelCall(sampling=SamplingState()), 0, lambda: block.weights, *block.inputs(100))


@pytest.mark.parametrize("tokens", [1, 40])
def test_tokens_that_are_all_alike_put_no_block_out_of_line(device, tokens):
    block = OneBlock.random(TINY, torch.float32, str(device)).quantized("int8")
    (x, *others), call = block.inputs(tokens), ModelCall(sampling=SamplingState())
    with torch.inference_mode():
        block.runner(None).run(call, 0, lambda: block.weights, x[:, :1].repeat(1, tokens, 1), *others)
    assert call.sampling.block_errors[0] < 0.05


def test_comfyui_shows_the_error_and_finds_the_bad_block_anew_in_each_sampling(studio):
    chain = [quantize(format="int8")]
    first, again = (studio.sample(chain, **BAD) for _ in range(2))
    assert first.distance(again) == 0
    for video in (first, again):
        [blocks] = video.report("quantize")["blocks"]
        assert blocks["in_16_bits"] == [2] and video.codes == ["block_in_16_bits"]
        assert mentions(video.text("quantize"), f"{blocks['errors']['2']:.2%}", "block 2")
    assert first.distance(studio.sample([quantize(format="int8", keep_blocks="2")], **BAD)) < studio.rounding


@pytest.mark.parametrize("other", ["half the memory", "halve forward"])
def test_a_bad_block_is_kept_while_weights_are_streamed_or_a_patch_splits_it(cpu, other):
    found, kept = (
        cpu.sample([quantize(format="int8", keep_blocks=blocks), patch(other)], **BAD) for blocks in ("", "2")
    )
    assert "block_in_16_bits" in found.codes and found.distance(kept) < cpu.rounding


def test_optimize_has_the_error_among_its_details(cpu):
    lines = cpu.sample([optimize(), fuse("lightning")]).report("optimize")["details"]
    assert any("Error of 8 bits" in line["text"] for line in lines)


def with_bad_layer():
    """Two hidden units of the second block are huge, and cancel."""
    model = bare()
    up, down = model.blocks[1].ffn.net[0].proj, model.blocks[1].ffn.net[2]
    up.weight.data[:2], up.bias.data[:2], down.weight.data[:, 1] = 0, 3000, -down.weight.data[:, 0]
    return model


@torch.no_grad()
def steps(model, prompt, timesteps):
    video = torch.randn(1, 36, 3, 10, 6, generator=torch.Generator().manual_seed(0))
    return torch.stack([model(video, torch.tensor([timestep]), prompt).sample for timestep in timesteps])


def test_diffusers_reads_a_bad_block_from_its_files_or_says_that_it_cannot(tmp_path):
    prompt = torch.randn(1, 20, 4096, generator=torch.Generator().manual_seed(1))
    found, kept, unread = (with_bad_layer() for _ in range(3))
    found.save_pretrained(tmp_path)
    reports = wansprint.optimize(found, source=tmp_path, **INT8), wansprint.optimize(unread, **INT8)
    wansprint.optimize(kept, keep_blocks=[1], **INT8)
    expected = steps(kept, prompt, [900, 500])
    assert relative_error(steps(found, prompt, [900, 500]), expected) < 1e-5
    [warning] = found.blocks[0].state.engine.reporter.warnings
    assert "Block 1" in warning
    with pytest.raises(wansprint.WanSprintError, match=r"Block 1 loses too much.*cannot be read.*keep_blocks"):
        steps(unread, prompt, [900])
    assert [report.quantize for report in reports] == ["int8"] * 2


def test_in_diffusers_a_sampling_is_one_prompt_at_falling_timesteps():
    model, (prompt, other) = bare(), torch.randn(2, 1, 20, 4096)
    report = wansprint.optimize(model, **INT8 | {"attention": "8bit", "tolerance": 1e-5})

    def recomputed(prompt, timestep):
        before = report.guard.recomputed
        steps(model, prompt, [timestep])
        return report.guard.recomputed > before

    calls = (prompt, 900), (other, 900), (prompt, 500), (other, 500), (prompt, 500), (prompt.clone(), 100)
    assert [recomputed(*call) for call in calls] == [True, True, False, False, True, True]
