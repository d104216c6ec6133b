"""Streaming weights, and splitting a block's work, in the engine."""

import random
from dataclasses import replace

import pytest
import torch

from harness import random_wan
from harness.one_block import HEAD_SIZE, OneBlock
from wansprint.attention.backends import AttentionSpec
from wansprint.attention.choice import AttentionPlan, choose_attention, heads_within
from wansprint.attention.guard import GuardStats
from wansprint.compile.options import Compilation
from wansprint.engine.memory import BlockMemory
from wansprint.engine.runner import QUICK_BLOCK, ModelCall
from wansprint.kernels import sdpa
from wansprint.quant.spec import WeightSpec
from wansprint.util.quality import relative_error
from wansprint.weights.streaming import Prefetcher, keeping_rank

pytestmark = pytest.mark.core


@pytest.mark.usefixtures("upload_thread")
@pytest.mark.parametrize("pinned", [True, False])
def test_every_block_gets_its_own_weights_in_any_order_while_the_card_lags(device, pinned):
    rng, size = random.Random(0), 5_000_000 if device.type == "cuda" else 50
    blocks = [[f"blocks.{i}.{name}.weight" for name in "ab"] for i in range(5)]
    sources = {name: torch.full((size,), rng.random()) for block in blocks for name in block}
    prefetcher, seen = Prefetcher([wanted for block in blocks for wanted in block], device, pinned), []
    for index in [*range(5), *range(5), *rng.choices(range(5), k=40)]:
        for wanted in rng.choice([[blocks[index]], [[each] for each in 2 * blocks[index]]]):
            weights = prefetcher.take(wanted, lambda name: WeightSpec(name, sources[name]))
            prefetcher.send_next(lambda name: WeightSpec(name, sources[name]))
            if device.type == "cuda":
                torch.cuda._sleep(rng.randrange(5_000_000))
            seen += [(name, spec.source.aminmax()) for name, spec in zip(wanted, weights, strict=True)]
            del weights
            torch.zeros(2 * size, device=device)  # takes whatever memory has just been freed
    assert [name for name, (low, high) in seen if not low == high == sources[name][0]] == []


def test_the_next_block_is_sent_ahead_and_a_new_order_is_learnt():
    prefetcher, sent = Prefetcher([f"blocks.{i}.a" for i in range(3)], torch.device("cpu"), False), []

    def sent_on_taking(index):
        sent.clear()
        prefetcher.take([f"blocks.{index}.a"], spec_of)
        prefetcher.send_next(spec_of)
        return list(sent)

    def spec_of(name):
        sent.append(int(name.split(".")[1]))
        return WeightSpec(name, torch.zeros(1))

    assert [sent_on_taking(index) for index in (0, 2, 1)] == [[0, 1], [2], [1, 2]]
    assert [sent_on_taking(index) for index in (0, 2, 1, 0)] == [[0, 2], [1], [0], [2]]


def test_kept_blocks_are_spread_among_the_streamed():
    order = sorted([*(f"blocks.{i}.ffn.0" for i in range(40)), "head.head"], key=keeping_rank)
    kept = sorted(int(name.split(".")[1]) for name in order[1:14])
    assert order[0] == "head.head"
    assert max(b - a for a, b in zip(kept, [*kept[1:], 40], strict=True)) <= 5


def test_every_split_gives_the_same_block(device):
    block = OneBlock.random(random_wan.Size(640, 1024, 1), torch.float32, device)
    runner, inputs = block.runner(None), block.inputs(301, batch=2, timesteps=7)
    whole, pauses = runner(block.weights, *inputs), []
    for chunk, group in ((300, 5), (64, 2), (301, 1)):
        split = replace(runner, chunk=chunk, group=group, pause=lambda: pauses.append(None))
        assert relative_error(split(block.weights, *inputs), whole) < 1e-5
    assert len(pauses) == 2 * (2 * 2 + (2 * 5 + 3) + 5)


def test_a_block_pauses_between_its_pieces_unless_the_one_before_was_quick(monkeypatch):
    block = OneBlock.random(random_wan.Size(256, 256, 1), torch.float32, "cpu")
    runner, inputs, pauses = replace(block.runner(None), chunk=8), block.inputs(16), []
    starts = iter(QUICK_BLOCK * start for start in (0, 0.5, 2.5, 3))
    monkeypatch.setattr("wansprint.engine.runner.perf_counter", starts.__next__)
    call = ModelCall(pause=lambda: pauses.append(index))
    for index in range(4):
        runner.run(call, index, lambda: block.weights, *inputs)
    assert pauses == 4 * [0] + 4 * [2]


def test_attention_in_pieces_is_exact(monkeypatch):
    q, k, v = torch.randn(3, 100, 256)
    monkeypatch.setattr(sdpa, "SCORES_AT_ONCE", 3000)
    assert relative_error(sdpa.attend_in_pieces(q, k, v, 2), sdpa.attend(q, k, v, 2)) < 1e-6


def test_less_room_never_picks_a_larger_split():
    memory = BlockMemory(5120, 13824, 40, torch.float16, 2, compiled=True)
    needs = [memory.reserve(75_600, memory.fitting(75_600, 81_920, gib << 30)[0]) for gib in range(10, 1, -1)]
    assert needs == sorted(needs, reverse=True)
    assert needs[-1] < 0.4 * needs[0]


@pytest.mark.gpu
def test_a_long_attention_is_cut_into_pieces_for_a_cancel():
    spec = AttentionSpec(torch.device("cuda", 0), torch.bfloat16, HEAD_SIZE)
    groups = [heads_within(0.75, spec, tokens, 40) for tokens in (1000, 400_000, 10_000_000)]
    assert groups[0] == 40 > groups[1] >= groups[2] == 1


@pytest.mark.gpu
@torch.inference_mode()
@pytest.mark.parametrize("backend", [None, "aoti", "jit"])
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_the_14b_block_takes_no_more_memory_than_it_announces(format, backend):
    block = OneBlock.random(random_wan.FULL, torch.float16, "cuda").quantized(format)
    device = torch.device("cuda", 0)
    spec = AttentionSpec(device, torch.bfloat16 if format == "fp8" else torch.float16, HEAD_SIZE)
    attention = choose_attention(AttentionPlan.of("auto"), spec, GuardStats()).attend
    runner = replace(block.runner(backend and Compilation(backend)), self_attention=attention)
    memory, inputs = runner.memory, block.inputs(32_760)
    whole, shares = runner(block.weights, *inputs), []
    for split in memory.chunkings(32_760, runner.chunk):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = replace(runner, chunk=split.chunk, group=split.group)(block.weights, *inputs)
        shares.append((torch.cuda.max_memory_allocated() - before) / memory.need(32_760, split))
        error = relative_error(result - inputs[0], whole - inputs[0])
        print(format, backend, split, f"{shares[-1]:.2f} of the need, off by {error:.4f}")
        assert error < 0.03
        del result
    assert 0.7 < min(shares) <= max(shares) < 1.05
