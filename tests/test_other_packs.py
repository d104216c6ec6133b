"""Nodes of other packs that most Wan workflows have. They run where OTHER_PACKS names a folder with those packs."""

import pytest
import torch
from studio import attention, compile_, fuse, loader, mentions, optimize, quantize, stock, stock_lora

from harness import random_wan
from harness.formats import write_gguf
from harness.graph import Graph

OURS = [fuse("lightning"), compile_()]


def nag(graph, model):
    _, negative, _ = graph.random_inputs((16, 16, 1))
    return graph.add("WanVideoNAG", model=model, conditioning=negative, nag_scale=11.0, nag_alpha=0.5, nag_tau=2.5)


def power_lora_loader(graph, model):
    rows = [("no_modulation", 0.7, True), ("lightx2v", 1.0, False), ("lightning", -0.3, True)]
    loras = {f"lora_{i}": {"lora": f"{n}.safetensors", "strength": s, "on": on} for i, (n, s, on) in enumerate(rows)}
    return graph.add("Power Lora Loader (rgthree)", model=model, **loras)


def assert_works_before_and_after(studio, node, rounding, **settings):
    studio.request("/free", {"unload_models": True, "free_memory": True})
    reference = studio.sample([stock_lora("lightning"), node], **settings)
    videos = [studio.sample(chain, **settings) for chain in ([node, *OURS], [*OURS, node])]
    assert max(video.distance(reference) for video in videos) < rounding
    assert "uncompiled" not in videos[0].text("compile") + videos[1].text("compile")
    fast = [*OURS, quantize(), attention("auto")]
    assert max(studio.sample(c, **settings).distance(reference) for c in ([node, *fast], [*fast, node])) < 0.08
    return reference


@pytest.mark.parametrize("model", ["fp16", "wan21"])
@pytest.mark.parametrize("cfg", [1.0, 2.0])
def test_wan_nag(with_packs, model, cfg):
    rounding = 4 * max(with_packs.rounding, 1e-4)
    reference = assert_works_before_and_after(with_packs, nag, rounding, model=model, cfg=cfg)
    assert with_packs.sample(OURS, model=model, cfg=cfg).distance(reference) > 2 * rounding


def test_power_lora_loader(with_packs):
    reference = assert_works_before_and_after(with_packs, power_lora_loader, 4 * with_packs.rounding)
    assert with_packs.sample(OURS).distance(reference) > 0.05


def test_optimize_lists_the_rows_of_power_lora_loader_that_are_on(with_packs):
    for chain in ([power_lora_loader, optimize()], [optimize(), power_lora_loader]):
        assert "LoRAs: lightning.safetensors at -0.3, no_modulation.safetensors at 0.7." in with_packs.sample(
            chain
        ).text("optimize")
    assert with_packs.sample([power_lora_loader, fuse("lightning")]).codes == ["lora_twice"]


def test_crossed_files_in_the_gguf_loader(with_packs, models):
    names = [f"Wan2.2-T2V-A14B-{expert}Noise-Q8_0.gguf" for expert in ("Low", "High")]
    for seed, name in enumerate(names):
        write_gguf(models / "diffusion_models" / name, random_wan.model(random_wan.TINY, seed, torch.float16), "Q8_0")
    graph = Graph()
    first, second = (
        graph.stock_lora(graph.add("UnetLoaderGGUF", unet_name=name), "lightning.safetensors") for name in names
    )
    graph.optimize(first, "optimize", model_low=second)
    video = with_packs.video(with_packs.run(with_packs.in_stages(graph, [["optimize", 0], ["optimize", 1]])))
    assert video.codes == ["wrong_expert"] * 2
    assert "LoRA for high noise: lightning.safetensors at 1." in video.text("optimize")


def with_latent(kind, **inputs):
    return lambda graph, model: graph.add(kind, model=model, latent=graph.random_inputs((64, 48, 9))[2], **inputs)


def test_enhance_a_video_keeps_our_attention_and_the_rest_compiled(with_packs):
    enhance = with_latent("WanVideoEnhanceAVideoKJ", weight=8.0)
    reference = assert_works_before_and_after(with_packs, enhance, 4 * with_packs.rounding)
    assert with_packs.sample(OURS).distance(reference) > 0.05
    video = with_packs.sample([enhance, optimize(strict=True), attention("exact")])
    assert mentions(video.text("optimize"), "self_attn", "WanVideoEnhanceAVideoKJ #")
    assert video.report("attention")["guard"][0]["heads"] == 12


def test_riflex_rope(with_packs):
    riflex = with_latent("ApplyRifleXRoPE_WanVideo", k=1)
    reference = assert_works_before_and_after(with_packs, riflex, with_packs.rounding)
    assert with_packs.sample(OURS).distance(reference) > 2 * with_packs.rounding


COMPILE = {"backend": "inductor", "fullgraph": False, "mode": "default", "dynamo_cache_size_limit": 64}
COMPILE |= {"compile_transformer_blocks_only": True}
FREE_NODES = {
    "Chunk FeedForward": stock("WanChunkFeedForward", chunks=2, dim_threshold=1024),
    "Compile Wan V2": stock("TorchCompileModelWanVideoV2", **COMPILE, dynamic=False),
    "Compile Advanced": stock("TorchCompileModelAdvanced", **COMPILE, dynamic="false", debug_compile_keys=False),
}


@pytest.mark.parametrize("node", FREE_NODES.values(), ids=FREE_NODES)
def test_a_node_that_our_compile_makes_needless_costs_nothing(with_packs, node):
    plain = with_packs.sample([optimize()])
    for chain in ([node, optimize()], [optimize(), node]):
        video = with_packs.sample(chain)
        assert (video.distance(plain), video.codes) == (0, [])


def test_the_community_workflow_with_optimize_added_anywhere(with_packs, models):
    write_gguf(models / "diffusion_models/q8.gguf", random_wan.model(random_wan.TINY, 1, torch.float16), "Q8_0")
    sage, is_cpu = stock("PathchSageAttentionKJ", sage_attention="auto"), "--cpu" in with_packs.flags
    settings = {
        "model": loader("UnetLoaderGGUF", unet_name="q8.gguf"),
        "size": (64, 48, 9) if is_cpu else (512, 512, 17),
    }
    chain = [power_lora_loader, sage, FREE_NODES["Compile Advanced"], nag]
    videos = [with_packs.sample([*chain[:at], optimize(strict=True), *chain[at:]], **settings) for at in (0, 2, 4)]
    # Last, since NAG embeds its prompt with whatever LoRAs the stock model was loaded with before.
    reference = with_packs.sample([power_lora_loader, nag], **settings)
    for video in videos:
        assert (video.distance(reference) < 0.08, video.codes) == (True, [])
        assert mentions(video.text("optimize"), "candidate", "attention_sage", "PathchSageAttentionKJ #")
        assert mentions(video.text("optimize"), "cross_attn", "It comes from WanVideoNAG #")
