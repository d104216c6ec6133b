"""The Quantize node, on a real server."""

import pytest
from safetensors.torch import load_file, save_file
from studio import compile_, executor, fuse, mentions, patch, quantize, stock_lora

from harness.client import PromptError
from harness.graph import Graph
from harness.random_wan import TINY, shapes

pytestmark = pytest.mark.core


@pytest.mark.parametrize("model", ["fp16", "bf16", "fp8_scaled"])
def test_stays_close_to_stock_and_is_not_identical(studio, model):
    video = studio.sample([quantize()], model=model)
    assert 0.004 < video.distance(studio.sample([], model=model)) < 0.05
    assert mentions(video.text("quantize"), "FP8", "3 of 3") and mentions(video.text("quantize"), 30, "layers")
    assert video.graphs("quantize").backend is None


def test_auto_takes_int8_and_says_so(studio):
    video = studio.sample([quantize(format="auto")])
    assert video.distance(studio.sample([quantize(format="int8")])) == 0
    assert "auto chose INT8" in video.text("quantize")


def test_kept_blocks_are_not_quantized(studio):
    reference = studio.sample([])
    assert studio.sample([quantize(keep_blocks="0-2")]).distance(reference) < studio.rounding
    some = studio.sample([quantize(keep_blocks="0, -1"), compile_()])
    assert studio.rounding < some.distance(reference) < studio.sample([quantize()]).distance(reference)
    assert mentions(some.text("quantize"), "1 of 3", "blocks 0, 2") and mentions(some.text("quantize"), 10, "layers")
    assert some.graphs().total == 5


@pytest.mark.smoke
@pytest.mark.parametrize("model", ["fp16", "fp8_scaled"])
def test_int8_is_closer_to_stock_than_fp8(studio, model):
    reference = studio.sample([stock_lora("lightning")], model=model)
    int8, fp8 = (studio.sample([fuse("lightning"), quantize(format=name)], model=model) for name in ("int8", "fp8"))
    assert 0.001 < int8.distance(reference) < fp8.distance(reference)
    assert mentions(int8.text("quantize"), "INT8", "3 of 3")


@pytest.mark.parametrize(
    "chain", [[patch("attn2_patch")], [patch("halve ffn")], [executor("streams")]], ids=["split", "stock", "traced"]
)
def test_int8_also_runs_under_patches_and_executors(studio, chain):
    for settings in ({}, {"size": (16, 16, 1), "prompt_tokens": 3}):
        assert (
            studio.sample([quantize(format="int8"), *chain], **settings).distance(studio.sample(chain, **settings))
            < 0.02
        )


@pytest.mark.gpu
def test_int8_compiles_with_aotinductor(gpu):
    for settings in ({"size": (160, 96, 9)}, {"size": (16, 16, 1), "prompt_tokens": 3}):
        assert (
            gpu.sample([quantize(format="int8"), compile_()], **settings).distance(gpu.sample([], **settings)) < 0.015
        )


def test_fp8_blocks_take_one_byte_a_weight_with_or_without_the_node(cpu):
    def loaded_bytes(model, step):
        graph = Graph()
        graph.add("HarnessLoadedBytes", "size", model=step(graph, graph.load(f"{model}.safetensors")))
        announced, loaded = cpu.run(graph).output("size")["bytes"]
        assert announced == loaded
        return loaded

    matrices = [shape for name, shape in shapes(TINY).items() if name.startswith("blocks.") and len(shape) == 2]
    # A CPU computes in fp32, and each row gains a scale.
    saved = sum(3 * rows * columns - 4 * rows for rows, columns in matrices)
    plain = loaded_bytes("fp16", fuse("lightning"))
    centres = sum(2 * columns + 4 * rows for rows, columns in matrices if columns == TINY.width)
    samples = sum(2 * 16 * columns for _, columns in matrices)
    assert loaded_bytes("fp16", quantize()) == plain - saved + centres + samples
    assert loaded_bytes("fp8_scaled", fuse("lightning")) == plain - saved


def test_a_block_that_the_model_lacks_fails_on_the_node(cpu):
    with pytest.raises(PromptError, match=r"node quantize: keep_blocks: '39'.*0-2"):
        cpu.sample([quantize(keep_blocks="0, 39")])


def test_a_second_node_with_other_settings_is_refused(cpu):
    with pytest.raises(PromptError, match=r"node second: .*Quantize \(node quantize\) with other settings"):
        cpu.sample([quantize(), quantize("second", keep_blocks="0")])


def test_pruned_rows_give_zeros_and_no_nan(studio, models):
    tensors = load_file(models / "diffusion_models/fp16.safetensors")
    for layer in ("blocks.0.ffn.0", "blocks.1.self_attn.v"):
        tensors[f"{layer}.weight"], tensors[f"{layer}.bias"] = (0 * tensors[f"{layer}.{n}"] for n in ("weight", "bias"))
    save_file(tensors, models / "diffusion_models/pruned.safetensors")
    reference = studio.sample([], model="pruned")
    for chain in ([quantize()], [quantize(), compile_()]):
        assert studio.sample(chain, model="pruned").distance(reference) < 0.05
