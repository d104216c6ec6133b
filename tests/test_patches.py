"""No patch of another node is lost, and few cost our speed. Stock ComfyUI with the same patch is the reference."""

import pytest
from cases import cases
from studio import attention, compile_, eager, fuse, mentions, optimize, patch, quantize, stock, stock_lora

from harness.client import PromptError

pytestmark = pytest.mark.core

SPLIT, STOCK = "attention runs on stock code for", "Blocks run on stock code, uncompiled, where"
OURS = [fuse("lightning"), eager()]


def replace(code, late=False):
    return stock("HarnessReplace", code=code, late=late)


def with_effect(studio, *steps, ours=OURS, **settings):
    """Our videos with these steps before and after our nodes, each held to stock's."""
    reference = studio.sample([stock_lora("lightning"), *steps], **settings)
    effect = studio.sample([stock_lora("lightning")], **settings).distance(reference)
    videos = [studio.sample(chain, **settings) for chain in ([*steps, *ours], [*ours, *steps])]
    assert max(video.distance(reference) for video in videos) < min(4 * studio.rounding, effect / 2)
    return videos


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("optimized_attention", SPLIT),
        ("WanSelfAttention.forward", SPLIT),
        ("WanT2VCrossAttention.forward", SPLIT),
        ("apply_rope1", SPLIT),
        ("WanAttentionBlock.forward", STOCK),
        ("repeat_e", STOCK),
        ("gelu", STOCK),
        ("rms_norm", STOCK),
        ("addcmul", STOCK),
        ("a hook on all modules", STOCK),
    ],
    ids=lambda value: "" if value in (SPLIT, STOCK) else value,
)
def test_replaced_code_keeps_its_effect_and_is_named_with_its_node(studio, code, said):
    name = code.rpartition(".")[2]
    for video in with_effect(studio, replace(code)):
        assert mentions(video.text("compile"), said, name, "HarnessReplace #", "Bypass")
        assert ("stock_blocks" in video.codes) == (said == STOCK)
    late = studio.sample([*OURS, replace(code, late=True)])
    assert late.distance(video) < 4 * studio.rounding
    assert mentions(late.warnings("compile"), STOCK, name, "HarnessReplace #")
    assert studio.sample(OURS).codes == []


@pytest.mark.parametrize(
    "code", cases(["optimized_attention", "WanT2VCrossAttention.forward"], ["optimized_attention"])
)
@pytest.mark.parametrize("ours", cases({"fp8": [quantize(), compile_()], "Optimize": [optimize()]}, in_ci=["fp8"]))
def test_replaced_code_keeps_its_effect_when_compiled_and_quantized(studio, code, ours):
    reference = studio.sample([replace(code)])
    assert studio.sample([]).distance(reference) > 0.1
    assert studio.sample([replace(code), *ours]).distance(reference) < 0.05


@pytest.mark.parametrize("code", ["cast_to", "another formula"])
def test_the_self_check_finds_what_cannot_be_seen(studio, code):
    for video in with_effect(studio, replace(code, late=True)):
        assert mentions(video.warnings("compile"), STOCK, "self-check", "differ by")
    assert "not compiled" in studio.sample([optimize(), replace(code, late=True)]).text("optimize")
    assert "self-check" in studio.sample([quantize(format="int8"), replace(code)]).warnings("quantize")
    with pytest.raises(PromptError, match=r"strict is on.*self-check"):
        studio.sample([optimize(strict=True), replace(code)])
    assert studio.sample([quantize(format="int8")]).text("quantize").count("stock code") == 0


def test_a_release_that_reads_a_weight_itself_gets_the_real_one(studio):
    with_effect(studio, replace("a read weight"))
    reference = studio.sample([stock_lora("lightning"), replace("a read weight")])
    chain = [fuse("lightning"), quantize(), replace("a read weight")]
    assert 0.005 < studio.sample(chain).distance(reference) < 0.05


def test_an_option_gets_the_stock_code_where_that_reads_it(cpu):
    for video in with_effect(cpu, replace("a new option"), patch("gain")):
        assert mentions(video.warnings("compile"), "the unknown option gain", "It comes from Harness")
    assert cpu.sample([*OURS, patch("gain")]).codes == []


def test_an_unknown_kind_of_patch_gets_the_stock_code(cpu):
    video = cpu.sample([*OURS, patch("unknown patch")])
    assert video.distance(cpu.sample([stock_lora("lightning")])) < cpu.rounding
    assert mentions(video.warnings("compile"), "the unknown patch new_patch", "HarnessPatch #")


@pytest.mark.parametrize("name", ["assign a weight", "assign a weight function", "assign eps"])
def test_what_is_assigned_to_a_layer_while_sampling_keeps_its_effect(cpu, name):
    for video in with_effect(cpu, patch(name)):
        assert mentions(video.warnings("compile"), STOCK, "a patch on")


def test_an_object_patch_on_a_tensor_is_the_weight_that_loras_are_added_to(studio):
    studio.forget()  # stock's own weights must not hold a LoRA when the patch reads them
    reference = studio.sample([patch("patch tensors"), stock_lora("lightning")])
    studio.forget()
    plain = studio.sample(OURS)
    assert plain.distance(reference) > 0.05
    for chain in ([*OURS, patch("patch tensors")], [patch("patch tensors"), *OURS]):
        video = studio.sample(chain)
        assert video.distance(reference) < 4 * studio.rounding
        assert video.codes == []
        assert studio.sample(OURS).distance(plain) == 0
    assert studio.sample([fuse("lightning"), quantize(), patch("patch tensors")]).distance(reference) < 0.05


def test_a_layer_of_another_nodes_own_is_refused_where_it_would_miss_a_lora(cpu):
    assert cpu.sample([eager(), patch("replace a layer")]).codes == ["stock_blocks"]
    with pytest.raises(PromptError, match=r"replaces the layer of blocks.1.ffn.2.weight.*cannot add a LoRA"):
        cpu.sample([*OURS, patch("replace a layer")])
    with pytest.raises(PromptError, match=r"blocks.1.ffn.2 .* after WanSprint's nodes"):
        cpu.sample([patch("replace a layer"), *OURS])


def test_a_bypass_lora_is_named_before_the_first_step(cpu):
    bypass = stock("LoraLoaderBypassModelOnly", lora_name="lightning.safetensors", strength_model=1.0)
    assert mentions(cpu.sample([eager(), bypass]).warnings("compile"), STOCK, "LoraLoaderBypassModelOnly #")


def kernel_calls(studio, chain):
    before = studio.log.count("the swapped kernel ran")
    video = studio.sample(chain)
    return video, studio.log.count("the swapped kernel ran") - before


def test_a_patch_that_only_swaps_the_kernel_is_a_candidate(cpu):
    swap, plain = patch("swap the kernel"), cpu.sample([optimize()])
    for chain in ([swap, optimize()], [optimize(strict=True), swap]):
        video, calls = kernel_calls(cpu, chain)
        assert (video.distance(plain), calls, video.codes) == (0, 0, [])
        assert mentions(video.text("optimize"), "candidate", "attention_sage", "HarnessPatch #", "runs in its place")
    guided, calls = kernel_calls(cpu, [swap, eager(), attention("exact"), patch("guide")])
    assert calls == 0
    assert "the mode is exact" in guided.text("attention")


def test_a_swapped_kernel_runs_under_the_guard_where_it_is_the_only_one(cpu):
    alone = stock("HarnessOnlyKernel", kernel="none")
    video, calls = kernel_calls(cpu, [patch("swap the kernel"), eager(), attention("8bit"), alone])
    assert calls >= 6
    assert 0 < video.distance(cpu.sample([])) < 0.01
    assert mentions(video.text("attention"), "attention_sage", "runs under the guard")
    assert mentions(video.text("attention"), "Guard", "0 of 12")
    broken = cpu.sample([patch("swap in a broken kernel"), eager(), attention("8bit")])
    assert mentions(broken.text("attention"), "attention_sage", "runs in its place", "wrong numbers")


def test_without_our_attention_a_swapped_kernel_runs_in_whole_blocks(studio):
    video, calls = kernel_calls(studio, [patch("swap the kernel"), eager()])
    assert calls == 6
    assert mentions(video.text("compile"), "Self-attention: attention_sage", "HarnessPatch #")
    assert "stock code" not in video.text("compile")


def test_comfyuis_attention_backend_node_is_a_candidate(studio):
    if not studio.request("/object_info/ModelAttentionBackend"):
        pytest.skip("needs ComfyUI 0.33")
    video = studio.sample([stock("ModelAttentionBackend", attention="pytorch attention"), optimize(strict=True)])
    assert mentions(video.text("optimize"), "candidate", "attention_pytorch", "ModelAttentionBackend #")


@pytest.mark.gpu
def test_comfyuis_flag_for_its_int8_kernel_is_a_candidate(gpu, restart, cache):
    if gpu.comfyui_version < (0, 33):
        pytest.skip("needs ComfyUI 0.33")
    with restart(cache, ["--use-ck-attention"]) as server:
        reference, size = gpu.sample([], size=(512, 512, 17)), {"size": (512, 512, 17)}
        videos = [server.sample(chain, **size) for chain in ([eager()], [eager(), attention("auto")])]
    assert all(video.distance(reference) < 0.03 and "stock_blocks" not in video.codes for video in videos)
    assert mentions(videos[0].text("compile"), "Self-attention: attention_comfy_kitchen_int8", "started with")
    assert mentions(videos[1].text("attention"), "candidate", "attention_comfy_kitchen_int8")


def test_sparse_attention_keeps_its_effect_and_gets_ours_where_it_is_dense(studio):
    for video in with_effect(studio, patch("sparse"), ours=[*OURS, attention("exact")]):
        assert video.codes == []
        assert video.report("attention")["guard"][0]["heads"] == 4


def test_an_override_that_never_calls_ours_is_named_before_the_first_step(cpu):
    chain = [quantize(), optimize(strict=True), patch("cudnn attention")]  # which would fail in the first step
    with pytest.raises(PromptError, match=r"attention_not_used.*HarnessPatch #"):
        cpu.sample(chain)


def test_a_patch_of_the_whole_self_attention_keeps_our_attention_and_the_other_graphs(studio):
    for video in with_effect(studio, patch("enhance"), ours=[*OURS, attention("exact")]):
        assert video.codes == []
        assert video.report("attention")["guard"][0]["heads"] == 12
    video = studio.sample([patch("enhance"), fuse("lightning"), quantize(), optimize()])
    assert video.distance(studio.sample([stock_lora("lightning"), patch("enhance")])) < 0.06
    assert mentions(video.text("optimize"), 3, SPLIT, "self_attn", "HarnessPatch #")
    assert "8-bit weights, compiled" in video.text("optimize")


def test_chunking_the_feed_forward_costs_nothing_unless_it_does_more(cpu):
    plain = cpu.sample(OURS)
    for chain in ([patch("chunk ffn"), *OURS], [*OURS, patch("chunk ffn")]):
        video = cpu.sample(chain)
        assert (video.distance(plain), video.codes) == (0, [])
    assert all(video.codes == ["stock_blocks"] for video in with_effect(cpu, patch("chunk and halve ffn")))


def test_another_rope_works_before_and_after(studio):
    assert all(video.codes == [] for video in with_effect(studio, patch("other rope")))


@pytest.mark.parametrize(
    "node", [stock("TorchCompileModel", backend="inductor"), patch("compile blocks")], ids=["", "old"]
)
def test_a_torch_compile_node_is_a_request_to_compile(studio, node):
    reference = studio.sample([quantize(), compile_()])
    for chain in ([node, quantize()], [quantize(), node]):
        video = studio.sample(chain)
        assert (video.distance(reference), video.graphs("quantize").backend) == (0, "aoti")
    for chain in ([node, optimize()], [optimize(), node], [quantize(), node, compile_(preset="fast", backend="aoti")]):
        assert studio.sample(chain).codes == []
