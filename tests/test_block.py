"""The engine's block against diffusers' own."""

import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock

from harness import random_wan
from harness.one_block import HEAD_SIZE, OneBlock
from wansprint.attention.backends import AttentionSpec
from wansprint.attention.choice import fastest_kernels
from wansprint.compile.options import Compilation
from wansprint.util.errors import WanSprintError
from wansprint.util.quality import relative_error

pytestmark = pytest.mark.core

AOTI = Compilation("aoti")
DIFFUSERS_NAMES = {
    "self_attn": "attn1",
    "cross_attn": "attn2",
    ".q.": ".to_q.",
    ".k.": ".to_k.",
    ".v.": ".to_v.",
    ".o.": ".to_out.0.",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "norm3": "norm2",
    "modulation": "scale_shift_table",
}


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def diffusers_block(block, x, e, freqs, context):
    weights = block.weights
    for ours, theirs in DIFFUSERS_NAMES.items():
        weights = {name.replace(ours, theirs): tensor for name, tensor in weights.items()}
    feed_forward, width = block.weights["ffn.0.weight"].shape
    with torch.device("meta"):
        module = WanTransformerBlock(width, feed_forward, width // HEAD_SIZE, cross_attn_norm=True)
    module.load_state_dict(weights, assign=True)
    e = e[:, 0] if e.shape[1] == 1 else e.repeat_interleave(x.shape[1] // e.shape[1], dim=1)
    rotary = tuple(freqs[:, :, None, :, i, 0].repeat_interleave(2, dim=-1) for i in (0, 1))
    return module(x, context, e, rotary)


def worst_error(block, compilation, inputs, reference):
    """Of the block's update, in the worst run of 1000 tokens: a wrong chunk or tail must not hide in the mean."""
    x, out = inputs[0], block.runner(compilation)(block.weights, *inputs)
    parts = zip((out - x).split(1000, dim=1), (reference - x).split(1000, dim=1), strict=True)
    return torch.tensor([relative_error(*part) for part in parts]).max()


@pytest.mark.parametrize("compilation", [None, AOTI], ids=["eager", "aoti"])
@pytest.mark.parametrize(
    "shape", [{"tokens": 1}, {"tokens": 90, "batch": 2}, {"tokens": 4500, "timesteps": 3}], ids=str
)
def test_matches_diffusers(compilation, shape):
    block = OneBlock.random(random_wan.TINY, torch.float32, "cpu")
    inputs = block.inputs(**shape)
    reference = diffusers_block(block, *inputs)
    assert worst_error(block, compilation, inputs, reference) < 1e-5
    assert 0.01 < worst_error(block.quantized(), compilation, inputs, reference) < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "fp16"])
@pytest.mark.parametrize(
    ("tokens", "batch"), [(1, 1), (32_760, 2), (334_560, 1)], ids=["16x16x1", "832x480x81", "1920x1088x161"]
)
def test_the_14b_block_matches_diffusers_on_the_gpu(tokens, batch, fp8):
    if tokens > 100_000 and torch.cuda.get_device_properties(0).total_memory < 70 << 30:
        pytest.skip("the reference needs an 80 GB card at this size")
    block = OneBlock.random(random_wan.FULL, torch.float16, "cuda")
    inputs = block.inputs(tokens, batch)
    reference = diffusers_block(block, *inputs)
    error = worst_error(block.quantized() if fp8 else block, AOTI, inputs, reference)
    print(f"{tokens} tokens, fp8={fp8}: {error:.4f}")
    assert error < (0.08 if fp8 else 0.003)


@pytest.mark.gpu
def test_cudnn_is_the_fastest_kernel_on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    assert fastest_kernels(AttentionSpec(torch.device("cuda", 0), torch.float16, HEAD_SIZE))[0] == "cuDNN"


@pytest.mark.gpu
def test_a_package_that_runs_out_of_memory_says_so_and_works_again():
    block = OneBlock.random(random_wan.FULL, torch.float16, "cuda").quantized()
    runner, inputs = block.runner(AOTI), block.inputs(32_760)
    expected = runner(block.weights, *inputs)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (400 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(torch.OutOfMemoryError, match="ran out of memory in the graph 'before'"):
            runner(block.weights, *inputs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(runner(block.weights, *inputs), expected)


def test_a_package_checks_its_inputs():
    block = OneBlock.random(random_wan.TINY, torch.float32, "cpu")
    runner, (x, e, freqs, context) = block.runner(AOTI), block.inputs(20)
    strided = x.transpose(1, 2).contiguous().transpose(1, 2)
    assert torch.equal(runner(block.weights, strided, e, freqs, context), runner(block.weights, x, e, freqs, context))
    for inputs, cause in [
        ((x.half(), e, freqs, context), "x of the graph 'before' needs 2 axes of torch.float32"),
        ((x, e, freqs[:, :19], context), "freqs of the graph 'before' .* 19 in place of 20"),
        ((x, e, freqs, context[..., :128]), "context of the graph 'after' .* 128 in place of 256"),
        ((x, e, freqs, context[:, :1].expand(1, 70_000, 256)), "has prompt 70000. The limit is 65536"),
    ]:
        with pytest.raises(WanSprintError, match=cause):
            runner(block.weights, *inputs)
