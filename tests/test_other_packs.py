"""Nodes of other packs that most Wan workflows have. They run where OTHER_PACKS names a folder with those packs."""

import pytest
from studio import attention, compile_, fuse, mentions, quantize, stock, stock_lora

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


def test_sage_attention_patch(with_packs):
    if "--cpu" in with_packs.flags:
        pytest.skip("SageAttention needs a GPU")
    sage = stock("PathchSageAttentionKJ", sage_attention="auto")
    assert_works_before_and_after(with_packs, sage, 0.02, size=(256, 256, 13))
    video = with_packs.sample([sage, *OURS, attention("exact")], size=(256, 256, 13))
    assert video.distance(with_packs.sample([*OURS, attention("exact")], size=(256, 256, 13))) > 0
    assert mentions(video.warnings("attention"), "Not used", "another node")
