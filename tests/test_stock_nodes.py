"""Stock nodes and other packs' kinds of patch, before and after ours."""

import pytest
from cases import cases
from studio import MARGIN, attention, compile_, eager, fuse, mentions, patch, quantize, stock, stock_lora

from harness.client import PromptError

SKIP_LAYERS = {"double_layers": "1", "single_layers": "", "scale": 3.0, "start_percent": 0.0, "end_percent": 1.0}
CACHE = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
WINDOWS = {"context_length": 5, "context_overlap": 0, "context_schedule": "standard_static", "context_stride": 1}
WINDOWS |= {"closed_loop": False, "fuse_method": "pyramid", "freenoise": False}
WINDOWS |= {"retain_first_frame": False, "split_conds_to_windows": False}
ROPE = {"scale_x": 3.0, "shift_x": 1.0, "scale_y": 0.2, "shift_y": 0.0, "scale_t": 4.0, "shift_t": 2.0}
STOCK_NODES = {
    "LoRA loader": stock_lora("lightning"),
    "ModelSamplingSD3": stock("ModelSamplingSD3", shift=2.0),
    "Skip Layer Guidance": stock("SkipLayerGuidanceDiT", **SKIP_LAYERS, rescaling_scale=0.0),
    "EasyCache": stock("EasyCache", **CACHE),
    "LazyCache": stock("LazyCache", **CACHE),
    "context windows": stock("WanContextWindowsManual", **WINDOWS),
    "ScaleROPE": stock("ScaleROPE", **ROPE),
    "CFGZeroStar": stock("CFGZeroStar"),
    "CFGNorm": stock("CFGNorm", strength=0.8),
    "RescaleCFG": stock("RescaleCFG", multiplier=1.0),
    "APG": stock("APG", eta=0.0, norm_threshold=1.0, momentum=0.0),
    "TCFG": stock("TCFG"),
}
ONE_OF_EACH_KIND = [name for name in STOCK_NODES if name not in ("LazyCache", "CFGNorm", "TCFG")]
SETTINGS = {"cfg": 4.0, "steps": 4, "prompt_tokens": 80}
OURS = [fuse("no_modulation"), compile_()]


@pytest.mark.parametrize("node", cases(STOCK_NODES, in_ci=ONE_OF_EACH_KIND))
def test_stock_nodes_work_before_and_after_ours(studio, node):
    def sample(*chain):
        return studio.sample(chain, **SETTINGS)

    reference = sample(stock_lora("no_modulation"), node)
    effect = sample(stock_lora("no_modulation")).distance(reference)
    for chain in ([node, *OURS], [*OURS, node]):
        assert sample(*chain).distance(reference) < min(4 * studio.rounding, effect / 2)
    before, after = sample(node, quantize(), *OURS), sample(quantize(), *OURS, node)
    assert before.distance(after) == 0
    assert before.distance(reference) < 0.15
    assert "stock code" not in after.text("compile")
    assert "Warning" not in before.text("quantize")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("halve attention", "In 3 blocks, attention runs on stock code for an attention override. The rest runs on"),
        ("attn1_patch", "In 3 blocks, attention runs on stock code for attn1_patch"),
        ("attn2_patch", "In 3 blocks, attention runs on stock code for attn2_patch"),
        ("guide", "In 3 blocks, attention runs on stock code for a patch on cross_attn"),
        ("halve ffn", "Blocks run on stock code, uncompiled, where a patch on ffn needs it"),
        ("late override", "Blocks run on stock code, uncompiled, where an attention override needs it"),
    ],
    ids=lambda value: "" if " runs " in value or " run " in value else value,
)
@pytest.mark.parametrize("blocks", cases({"eager": eager(), "compiled": compile_()}, in_ci=["eager"]))
def test_a_patch_inside_the_block_applies_before_and_after_ours(studio, name, said, blocks):
    def sample(*chain):
        return studio.sample(chain, cfg=2.0)

    lora, ours = stock_lora("lightning"), [fuse("lightning"), blocks]
    reference = sample(lora, patch(name))
    effect = sample(lora).distance(reference)
    for chain in ([patch(name), *ours], [*ours, patch(name)], [patch(name), *ours, attention("exact")]):
        video = sample(*chain)
        assert video.distance(reference) < min(4 * studio.rounding, effect / 2)
        assert said in video.all_text
        assert ("uncompiled" in video.all_text) == ("uncompiled" in said)
    limit = MARGIN * {"attn2_patch": 0.063, "guide": 0.039}.get(name, 0.028)
    quantized = sample(fuse("lightning"), compile_(), quantize(), patch(name))
    assert 0.01 < quantized.distance(reference) < limit
    assert said in quantized.text("compile")
    assert ("uncompiled" in quantized.text("compile")) == ("uncompiled" in said)
    assert 0.01 < sample(patch(name), fuse("lightning"), quantize()).distance(reference) < limit
    assert "stock code" not in sample(compile_()).text("compile")


def test_a_patch_on_one_block_leaves_the_others_whole(cpu):
    video = cpu.sample([eager(), patch("halve forward")])
    assert video.distance(cpu.sample([patch("halve forward")])) < cpu.rounding
    assert mentions(video.text("compile"), 1, "attention", "stock code")


def test_a_wrapper_that_holds_the_models_layers_works_after_ours_and_is_refused_before(cpu):
    wrapper = patch("swap while running")
    assert cpu.sample([compile_(), wrapper]).distance(cpu.sample([wrapper])) < cpu.rounding
    with pytest.raises(PromptError, match=r"model_function_wrapper is tied to the original layers"):
        cpu.sample([wrapper, compile_()])


def test_a_prompt_that_a_node_embeds_does_not_depend_on_what_is_loaded(studio):
    chain = [fuse("lightx2v"), quantize(), patch("guide")]
    studio.request("/free", {"unload_models": True, "free_memory": True})
    first = studio.sample(chain)
    studio.sample([fuse("no_modulation", 2.0)])
    assert studio.sample([*chain[:2], stock("ModelSamplingSD3", shift=8.0), chain[2]]).distance(first) == 0
