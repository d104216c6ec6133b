"""The Fuse nodes, on a real server."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from studio import compile_, fuse, mentions, quantize, stock_lora

from harness import random_wan
from harness.client import PromptError
from harness.graph import Graph

pytestmark = pytest.mark.core


@pytest.mark.parametrize("model", ["fp16", "bf16"])
@pytest.mark.parametrize(("lora", "strength"), [("no_modulation", 3.0), ("lightning", 1.0), ("lightning", -0.5)])
def test_matches_the_stock_loader(studio, model, lora, strength):
    reference = studio.sample([stock_lora(lora, strength)], model=model)
    rounding = studio.rounding * (8 if model == "bf16" else 1)
    assert studio.sample([fuse(lora, strength)], model=model).distance(reference) < rounding
    assert studio.sample([], model=model).distance(reference) > 2 * rounding


def test_matches_the_formula_where_stock_drops_keys(cpu, models):
    weights = {name: t.float() for name, t in load_file(models / "diffusion_models/fp16.safetensors").items()}
    lora = {name: t.float() for name, t in load_file(models / "loras/lightx2v.safetensors").items()}
    for name, weight in weights.items():
        layer, kind = f"diffusion_model.{name}".rsplit(".", 1)
        if f"{layer}.lora_up.weight" in lora and kind == "weight":
            weight += 3 * lora[f"{layer}.lora_up.weight"] @ lora[f"{layer}.lora_down.weight"]
        else:
            weight += 3 * lora[layer + {"weight": ".diff", "bias": ".diff_b", "modulation": ".diff_m"}[kind]]
    save_file(weights, models / "diffusion_models/by_formula.safetensors")

    reference = cpu.sample([], model="by_formula")
    assert cpu.sample([fuse("lightx2v", 3.0)]).distance(reference) < cpu.rounding
    assert cpu.sample([fuse("lightx2v", 3.0), compile_()]).distance(reference) < cpu.rounding
    assert cpu.sample([stock_lora("lightx2v", 3.0)]).distance(reference) > 0.05


def test_lightx2v_node_gives_each_expert_its_own_file_and_default_strength(cpu):
    inputs = cpu.request("/object_info/WanSprintFuseLightx2v")["WanSprintFuseLightx2v"]["input"]["required"]
    defaults = {name: inputs[name][1]["default"] for name in ("strength_high", "strength_low")}

    def expert(output):
        def step(graph, high):
            files = {"lora_high": "lightx2v.safetensors", "lora_low": "lightning.safetensors"}
            low = graph.load("low.safetensors")
            graph.add("WanSprintFuseLightx2v", "both", model_high=high, model_low=low, **files, **defaults)
            return ["both", output]

        return cpu.sample([step])

    high, low = expert(0), expert(1)
    assert high.distance(cpu.sample([fuse("lightx2v", 3.0)])) == 0
    assert low.distance(cpu.sample([fuse("lightning", 1.0)], model="low")) == 0
    assert mentions(high.text("both"), "High", "lightx2v.safetensors", 3, 56)
    assert mentions(low.text("both"), "Low", "lightning.safetensors", 1, 30)


def test_says_what_it_skipped_also_when_cached_or_renumbered(cpu):
    for node in ("first", "first", "second"):
        text = cpu.sample([fuse("lightx2v", node=node)]).text(node)
        assert "56 layers changed" in text
        assert mentions(text, 31, "k_img")


def test_strength_zero_changes_nothing(cpu):
    video = cpu.sample([fuse("lightx2v", 0.0, "fuse")])
    assert video.distance(cpu.sample([])) < cpu.rounding
    assert ": 0 layers changed" in video.text("fuse")


def test_is_applied_once_however_often_it_is_queued(studio):
    chain = [fuse("lightx2v"), quantize()]
    first = studio.sample(chain, model="fp8_scaled")
    assert studio.sample(chain, model="fp8_scaled").distance(first) == 0
    studio.request("/free", {"unload_models": True})
    assert studio.sample(chain, model="fp8_scaled").distance(first) == 0


def test_a_file_replaced_under_its_name_is_read_again(cpu, models):
    for seed in (20, 21):
        save_file(random_wan.lightning(random_wan.TINY, seed, 0.2), models / f"loras/seed{seed}.safetensors")
        (models / "loras/next").write_bytes((models / f"loras/seed{seed}.safetensors").read_bytes())
        (models / "loras/next").replace(models / "loras/changing.safetensors")
        assert cpu.sample([fuse("changing")]).distance(cpu.sample([stock_lora(f"seed{seed}")])) < cpu.rounding


def test_an_fp8_file_takes_the_lora_without_quantize(studio):
    plain = studio.sample([fuse("lightning", 1.0, "fuse")])
    video = studio.sample([fuse("lightning", 1.0, "fuse")], model="fp8_scaled")
    assert video.distance(plain) < 0.05 < studio.sample([], model="fp8_scaled").distance(plain)
    assert studio.sample([fuse("lightning"), compile_()], model="fp8_scaled").distance(video) < studio.rounding


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("for_1.3b", r"for_1.3b.safetensors is for Wan 1.3B: blocks.0.self_attn.q.weight is 1536×1536 .* 256×256"),
        ("cut", r"cut.safetensors is cut off"),
        ("page", r"page.safetensors is a web page"),
        ("pointer", r"pointer.safetensors is a Git LFS pointer"),
        ("nan", r"nan.safetensors is damaged: head.diff_m holds NaN"),
        ("flux", r"flux.safetensors matches no layer .* Flux"),
    ],
)
def test_a_bad_file_fails_on_its_node(cpu, models, name, cause):
    (models / "loras/cut.safetensors").write_bytes((models / "loras/lightning.safetensors").read_bytes()[:-9])
    save_file({"double_blocks.0.img_attn.qkv.lora_up.weight": torch.ones(4, 2)}, models / "loras/flux.safetensors")
    (models / "loras/page.safetensors").write_text("<!DOCTYPE html><html></html>")
    (models / "loras/pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    save_file({"head.diff_m": torch.full((2, 256), torch.nan)}, models / "loras/nan.safetensors")
    graph = Graph()
    graph.add("PreviewAny", source=graph.fuse(graph.load("fp16.safetensors"), f"{name}.safetensors", node="fuse"))
    with pytest.raises(PromptError, match=f"node fuse: {cause}"):
        cpu.run(graph)


def test_a_file_overwritten_in_place_with_its_old_date_is_read_again(cpu, models):
    path = models / "loras/overwritten.safetensors"
    for seed in (22, 23):
        save_file(random_wan.lightning(random_wan.TINY, seed, 0.2), models / f"loras/seed{seed}.safetensors")
        path.write_bytes((models / f"loras/seed{seed}.safetensors").read_bytes())
        os.utime(path, (0, 0))
        assert cpu.sample([fuse("overwritten")]).distance(cpu.sample([stock_lora(f"seed{seed}")])) < cpu.rounding


@pytest.mark.parametrize(
    ("experts", "loras", "strength", "warnings"),
    [
        ("high low", "high_noise low_noise", 1.0, []),
        ("high low", "lightx2v lightx2v", 3.0, []),
        ("high low", "lightning lightning", 3.0, ["lightning.safetensors seems to be made for Wan 2.2"]),
        (
            "high low",
            "low_noise high_noise",
            1.0,
            ["low-noise expert, and is added", "high-noise expert, and is added"],
        ),
        ("low high", "high_noise low_noise", 1.0, ["is on model_high. Swapped?", "is on model_low. Swapped?"]),
        ("high low", "high_noise low_noise", 3.0, ["made for Wan 2.2, whose LoRAs want strength 1.0, not 3"]),
    ],
)
def test_warns_of_likely_slips(cpu, models, experts, loras, strength, warnings):
    for name in ("high_noise", "low_noise"):
        (models / f"loras/{name}.safetensors").write_bytes((models / "loras/lightning.safetensors").read_bytes())
    graph = Graph()
    high, low = (graph.load(f"tiny_i2v_{expert}.safetensors") for expert in experts.split())
    files = dict(zip(("lora_high", "lora_low"), (f"{name}.safetensors" for name in loras.split()), strict=True))
    settings = {"model_high": high, "model_low": low, "strength_high": strength, "strength_low": 1.0, **files}
    graph.add("PreviewAny", source=graph.add("WanSprintFuseLightx2v", "both", **settings))
    lines = [line for line in cpu.run(graph).text("both").splitlines() if line.startswith("Warning")]
    assert [warning in line for warning, line in zip(warnings, lines, strict=True)] == [True] * len(warnings)


def test_the_single_node_knows_the_expert_from_the_models_name(cpu, models):
    (models / "loras/style_LOW.safetensors").write_bytes((models / "loras/lightning.safetensors").read_bytes())
    assert "Swapped?" in cpu.sample([fuse("style_LOW", node="fuse")], model="tiny_i2v_high").text("fuse")
    assert "Warning" not in cpu.sample([fuse("style_LOW", node="fuse")], model="tiny_i2v_low").text("fuse")


def test_an_image_to_video_lora_works_on_a_text_to_video_model_as_in_stock(cpu, variants):
    video = cpu.sample([fuse("no_modulation", node="fuse")], model="t2v")
    assert video.distance(cpu.sample([stock_lora("no_modulation")], model="t2v")) < cpu.rounding
    assert "diffusion_model.patch_embedding.diff" in video.warnings("fuse")


def test_ram_stays_flat_over_fifty_prompts_with_changing_loras(cpu):
    def private_ram_after(prompts):
        for i in prompts:
            cpu.sample([fuse(("lightning", "lightx2v")[i % 2], 1 + i / 100), quantize()], steps=1, prompt_tokens=8)
        memory = cpu.process.memory_info()
        return memory.rss - memory.shared

    settled = private_ram_after(range(10))
    # Each prompt loads 8 MB of weights, so keeping them would take 400 MB.
    assert private_ram_after(range(10, 60)) - settled < 60 << 20
