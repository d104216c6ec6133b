"""What both hosts get from the engine."""

import ast
import copy
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from pipelines import EXACT, bare, call
from safetensors.torch import load_file, save_file
from studio import attention, fuse, mentions, patch, quantize, stock

from harness.one_block import OneBlock
from harness.random_wan import TINY, Size
from wansprint import optimize
from wansprint.attention import choice
from wansprint.attention.backends import SDPA
from wansprint.attention.context import AttentionContext
from wansprint.compile.graphs import PackageError
from wansprint.compile.options import Compilation
from wansprint.engine import BlockKind, ModelCall, Recipe, Reporter, build
from wansprint.kernels import sdpa
from wansprint.quant.quantization import Quantization
from wansprint.util.quality import relative_error
from wansprint.wan.config import WanConfig

EAGER = {"quantize": None, "compile": None, "attention": "exact", "device": "cpu"}


def only_backend(monkeypatch, spy):
    """Exact attention, which calls `spy` with the context of every call but the probe's."""

    def attend(_, q, k, v, heads, context):
        if context.layout.grid:
            spy(context)
        return SDPA.attend(q, k, v, heads)

    monkeypatch.setattr(choice, "BACKENDS", [SDPA])
    monkeypatch.setattr(type(SDPA), "__call__", attend)


def test_build_needs_only_a_recipe_sizes_and_a_device():
    config = WanConfig(256, 512, 2, blocks=3, channels=16, latents=16)
    engine = build(Recipe(Quantization("fp8_in_fp32", frozenset({1}))), config, torch.device("cpu"))
    assert [engine.kind(block).quantized for block in range(3)] == [True, False, True]
    assert set(engine.runners) == {BlockKind(quantized=True), BlockKind(quantized=False)}


@pytest.mark.parametrize(
    "chain", [[], [quantize()], [quantize(), patch("halve attention")]], ids=["stock block", "whole", "split"]
)
def test_in_comfyui_attention_is_told_its_grid_step_and_block(cpu, chain):
    logged = len(cpu.log)
    cpu.sample([*chain, attention("exact"), stock("HarnessLogContexts")], size=(72, 48, 9))
    told = [ast.literal_eval(text) for text in re.findall(r"context: (\(.*\))", cpu.log[logged:])]
    assert [(grid, block, head) for grid, _, block, head in told] == [((3, 3, 5), block, 0) for block in (0, 1, 2)] * 2
    timesteps = [timestep for _, timestep, _, _ in told]
    assert timesteps[:3] == [1000] * 3 and 0 < timesteps[3] == timesteps[5] < 1000


def test_in_diffusers_attention_is_told_its_grid_step_and_block(monkeypatch):
    told = []
    only_backend(monkeypatch, lambda each: told.append((each.layout.grid, each.timestep, each.block, each.first_head)))
    optimize(model := bare(), **EAGER)
    call(model)
    call(model, timestep=torch.tensor([[0] * 15 + [300] * 30]))
    assert told == [((3, 5, 3), timestep, block, 0) for timestep in (700, 300) for block in range(3)]


def test_a_group_of_heads_is_told_its_first():
    block, told = OneBlock.random(Size(640, 128, 1), torch.float32, "cpu"), []

    def attend(q, k, v, heads, context):
        told.append((context.block, context.first_head, heads))
        return q

    runner = replace(block.runner(None), self_attention=attend, group=2)
    runner(block.weights, *block.inputs(20), context=AttentionContext(block=7))
    assert told == [(7, 0, 2), (7, 2, 2), (7, 4, 1)]


def test_diffusers_goes_on_in_smaller_pieces_when_memory_runs_out(monkeypatch, caplog):
    failures = [torch.OutOfMemoryError()] * 2

    def fail(_):
        if failures:
            raise failures.pop()

    only_backend(monkeypatch, fail)
    optimize(model := bare(), **EAGER)
    assert relative_error(call(model), call(bare())) < EXACT
    assert mentions(caplog.text, "WARNING", "Memory", "1 head")
    failures += [torch.OutOfMemoryError()] * 10
    with pytest.raises(torch.OutOfMemoryError):
        call(model)


def test_a_package_that_fails_for_another_cause_is_not_called_out_of_memory():
    block, reporter = OneBlock.random(TINY, torch.float32, "cpu"), Reporter()
    runner, inputs = block.runner(Compilation("aoti"), reporter=reporter), block.inputs(20)
    broken = copy.copy(package := runner.graphs["before"])
    broken._run = lambda tensors: package._run(tensors[1:])  # each torch words this failure in its own way
    with pytest.raises(PackageError, match="'before'"):
        replace(runner, graphs={**runner.graphs, "before": broken}).run(ModelCall(), 0, lambda: block.weights, *inputs)
    assert reporter.warnings and not mentions("\n".join(reporter.warnings), "Memory")


def test_lora_keys_with_no_place_are_the_same_warning_in_both_hosts(cpu, models):
    path = models / "loras/one key too many.safetensors"
    extra = {"diffusion_model.blocks.7.ffn.0.diff_b": torch.ones(TINY.feed_forward)}
    save_file(load_file(models / "loras/lightning.safetensors") | extra, path)
    [warning] = optimize(bare(), path, **EAGER).warnings
    assert "blocks.7.ffn.0.diff_b" in warning
    assert warning in cpu.sample([fuse(path.stem, node="fuse")]).warnings("fuse")


@pytest.mark.parametrize(
    ("blocks", "vace_blocks", "kept", "expected"),
    [(40, 8, {0, 4, 5, 39}, {0, 1}), (30, 15, {28, 29}, {14}), (40, 0, {0}, set())],
)
def test_a_vace_block_is_kept_with_the_block_that_it_feeds(blocks, vace_blocks, kept, expected):
    config = WanConfig(256, 512, 2, blocks, 16, 16, vace_blocks=vace_blocks)
    assert Quantization().keeping(frozenset(kept), config).keep_vace_blocks == expected


def test_preferring_a_kernel_changes_nothing_for_another_thread(device):
    qkv = torch.randn(3, 2000, 256, device=device, dtype=torch.float16)

    def seen():
        flags = torch.backends.cuda
        enabled = [flags.flash_sdp_enabled(), flags.cudnn_sdp_enabled(), flags.mem_efficient_sdp_enabled()]
        return enabled, sdpa.attend(*qkv, 2).tolist()

    before = seen()
    with sdpa.preferring(["memory-efficient"]), ThreadPoolExecutor(1) as other:
        assert other.submit(seen).result() == before
        assert (seen() == before) == (device.type == "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", sdpa.SDPA_KERNELS)
def test_a_kernel_called_directly_gives_the_bits_of_torchs_own_choice_of_it(name):
    qkv = torch.randn(3, 2000, 256, device="cuda", dtype=torch.bfloat16)
    with torch.nn.attention.sdpa_kernel(sdpa.SDPA_KERNELS[name].backend):
        expected = sdpa.attend(*qkv, 2)
    assert torch.equal(sdpa.attend_on(name, *qkv, 2), expected)
    assert torch.equal(sdpa.on_kernels([name])(*qkv, 2), expected)
