"""Our nodes among stock nodes and other packs' patches, on a real server."""

import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file
from studio import compile_, fuse, mentions, patch, quantize, stock, stock_lora

from harness.client import PromptError
from harness.graph import Graph

pytestmark = pytest.mark.core


def test_every_order_of_the_three_nodes_gives_the_same_latents(studio):
    orders = itertools.permutations([fuse("lightx2v", 0.2), quantize(), compile_()])
    first, *others = (studio.sample(order, model="fp8_scaled") for order in orders)
    assert [video.distance(first) for video in others] == [0] * 5


def test_the_order_of_loras_does_not_matter_whoever_loads_them(studio):
    orders = itertools.permutations([fuse("lightx2v"), fuse("no_modulation", 0.7), stock_lora("lightning")])
    first, *others = (studio.sample([*order, quantize()]) for order in orders)
    assert [video.distance(first) for video in others] == [0] * 5


@pytest.mark.parametrize("model", ["fp16", "fp8_scaled"])
def test_branches_from_one_loader_do_not_touch_each_other(studio, model):
    chains = [[stock_lora("lightning")], [fuse("lightx2v"), quantize(), compile_()], [], [fuse("lightning", 2.0)]]
    studio.request("/free", {"unload_models": True, "free_memory": True})
    first = [studio.sample(chain, model=model) for chain in chains]
    for i in (0, 1, 0, 3, 2, 1, 3, 0, 2):
        assert studio.sample(chains[i], model=model).distance(first[i]) == 0
    assert "memory leak" not in studio.log


def test_a_stock_branch_is_untouched_within_one_prompt(studio):
    reference = studio.sample([stock_lora("lightning")], model="fp8_scaled")
    graph = studio.prompt([stock_lora("lightning")], model="fp8_scaled")
    model = graph.compile(graph.quantize(graph.fuse(graph["sampler"]["inputs"]["model"], "lightx2v.safetensors")))
    ours = graph.sampler(model, graph.random_inputs((64, 48, 9)), range(2), 2, seed=5)
    # None of our latents: the same empty start, but the stock sampler must wait for ours.
    start = graph["sampler"]["inputs"]["latent_image"]
    graph["sampler"]["inputs"]["latent_image"] = graph.add("LatentBlend", samples1=start, samples2=ours, blend_factor=1)
    assert studio.video(studio.run(graph)).distance(reference) == 0


def test_a_bypass_lora_works_after_our_nodes(cpu):
    bypass = stock("LoraLoaderBypassModelOnly", lora_name="lightning.safetensors", strength_model=1.0)
    assert cpu.sample([compile_(), bypass]).distance(cpu.sample([stock_lora("lightning")])) < cpu.rounding
    with pytest.raises(PromptError, match=r"node compile: The patch 'bypass_lora' .* after WanSprint's nodes"):
        cpu.sample([bypass, compile_()])


def test_a_patch_that_is_more_than_a_sum_is_applied_as_stock_does(cpu, models):
    lora = load_file(models / "loras/lightning.safetensors")
    dora = {**lora, "diffusion_model.blocks.0.self_attn.o.dora_scale": torch.full((256, 1), 3.0)}
    save_file(dora, models / "loras/dora.safetensors")
    reference = cpu.sample([stock_lora("dora")])
    assert cpu.sample([stock_lora("dora"), compile_()]).distance(reference) < cpu.rounding
    assert cpu.sample([stock_lora("dora"), quantize()], model="fp8_scaled").distance(reference) < 0.05
    assert cpu.sample([stock_lora("lightning")]).distance(reference) > 0.01


def test_a_stock_loaders_lora_of_the_wrong_size_is_reported(cpu):
    video = cpu.sample([stock_lora("for_1.3b"), compile_()])
    assert video.distance(cpu.sample([])) < cpu.rounding
    assert mentions(video.warnings("compile"), "wrong size", 10)


def test_merging_and_saving_see_the_fused_weights(cpu, models):
    def merge(graph, model):
        return graph.add("ModelMergeSimple", model1=graph.load("low.safetensors"), model2=model, ratio=0.3)

    reference = cpu.sample([stock_lora("lightning"), merge])
    assert cpu.sample([fuse("lightning"), merge]).distance(reference) < cpu.rounding
    video = cpu.sample([stock_lora("lightning"), merge, compile_()])
    assert video.distance(reference) < cpu.rounding
    assert mentions(video.warnings("compile"), 4, "blocks.0.modulation", "left out")
    assert cpu.sample([fuse("lightning"), merge], model="fp8_scaled").distance(reference) < 0.05

    def merge_into(graph, model):
        return graph.add("ModelMergeSimple", model1=model, model2=graph.load("low.safetensors"), ratio=0.7)

    reference = cpu.sample([stock_lora("lightning"), merge_into])
    assert cpu.sample([fuse("lightning"), compile_(), merge_into]).distance(reference) < cpu.rounding

    graph = Graph()
    graph.add(
        "ModelSave", model=graph.fuse(graph.load("fp16.safetensors"), "lightx2v.safetensors"), filename_prefix="m"
    )
    cpu.run(graph)
    next((cpu.base / "output").glob("m_*.safetensors")).replace(models / "diffusion_models/saved.safetensors")
    assert cpu.sample([], model="saved").distance(cpu.sample([fuse("lightx2v")])) < cpu.rounding


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        ([patch("halve forward"), quantize()], "node quantize: The patch on .*cross_attn.forward .* after WanSprint's"),
        ([patch("halve the source's ffn"), quantize()], "node quantize: The patch on .*ffn.forward .* after WanSprint"),
        ([quantize(), patch("weight wrapper")], "node sampler: .*weight wrapper on .*head.head.weight"),
    ],
)
def test_a_patch_that_cannot_be_honoured_is_refused_by_name(cpu, chain, cause):
    reference = cpu.sample([quantize()])
    with pytest.raises(PromptError, match=cause):
        cpu.sample(chain)
    assert cpu.sample([quantize()]).distance(reference) == 0
