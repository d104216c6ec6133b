"""The small trained Wan through a real server: what it draws, and what each setting does to its picture."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from cases import cases
from safetensors.torch import load_file, save_file
from test_examples import frames

from harness.demo import demo
from harness.small_wan.files import WEIGHTS, model_name
from harness.small_wan.scenes import CPU_CLIP, GPU_CLIP, PROMPTS, Clip, Scene, at_evening
from harness.small_wan.text import embedding
from harness.small_wan.training import __main__ as training
from harness.small_wan.training import transformer
from harness.small_wan.twins import BAD_BLOCK, FACTORS, TWINS
from harness.small_wan.yardstick import LINE, REFERENCE, SCHEDULES, SETTINGS, Setting, measure
from wansprint.util.quality import relative_error, score

# Sparse attention skips nothing in the short one.
SHORT_CLIP, LONG_CLIP = Clip(256, 128, 13), Clip(256, 128, 33)
CASES = [("plain", Scene(0, SHORT_CLIP)), ("outliers", Scene(1, SHORT_CLIP))]
# Their PSNR on a CPU, in dB. `scripts/test --full -n0 -s -k holds_its_floor` prints them.
MEASURED = {
    LINE: (46.1, 44.0),
    "Attention exact": (100, 100),
    "Attention auto": (100, 100),
    "Attention 8bit": (62.9, 60.7),
    "Attention 8bit, INT8 kernel": (72.5, 68.7),
    "Attention 8bit, all-INT8 kernel": (67.3, 65.0),
    "Attention 8bit, INT8 and FP8 kernel": (62.9, 60.7),
    "Attention 8bit, FP8 kernel with fp16 sums": (63.0, 60.9),
    "Attention 8bit, Hopper kernel": (62.6, 61.2),
    "Attention sparse, tolerance 0.25": (46.2, 49.6),
    "Attention sparse": (57.4, 55.4),
    "Quantize int8": (61.8, 59.5),
    "Quantize int8, uncompiled": (61.4, 58.0),
    "Quantize int8, Attention 8bit": (59.5, 56.7),
    "Quantize int8, Attention sparse": (54.5, 55.0),
    "Quantize fp8": (50.5, 47.1),
    "Quantize fp8, uncompiled": (50.1, 47.6),
    "Quantize fp8, first and last block kept": (51.8, 49.0),
    "Quantize fp8, Attention 8bit": (49.6, 47.0),
    "Quantize fp8, Attention sparse": (47.6, 45.7),
    "Quantize auto, Attention auto": (61.8, 59.5),
    "fp8_scaled file, Quantize fp8, Attention auto": (46.9, 45.5),
    "fp8_scaled file, Quantize auto, all-INT8 kernel": (50.7, 46.1),
    "fp8_scaled file, Quantize auto, Attention sparse": (47.6, 44.3),
    "fp8_scaled file, comfy-kitchen's INT8": (50.7, 47.8),
    "fp8_scaled file, comfy-kitchen's FP8": (47.5, 43.9),
    "fp8_scaled file, Quantize auto, Attention auto": (50.7, 47.2),
}
MARGIN_DB = 3.0
# Each kind of loss once, and what the examples set. The twins' test holds sparse attention to its floor.
IN_CI = ["Attention 8bit", "Quantize fp8", "fp8_scaled file, Quantize auto, Attention auto"]


def clip_for(setting):
    return LONG_CLIP if setting.attention == "sparse" else SHORT_CLIP


def holds_its_floor(name, figures):
    print(name, [round(psnr, 1) for psnr in figures.psnrs])
    return all(psnr > measured - MARGIN_DB for psnr, measured in zip(figures.psnrs, MEASURED[name], strict=True))


@pytest.mark.parametrize("name", cases(list(SETTINGS), IN_CI))
def test_a_setting_holds_its_floor(cpu_with_libraries, name):
    setting = SETTINGS[name]
    scenes = [(twin, replace(scene, clip=clip_for(setting))) for twin, scene in CASES]
    figures = measure(cpu_with_libraries, setting, scenes)
    assert holds_its_floor(name, figures), figures
    if max(MEASURED[name]) < 100:  # or the setting did nothing
        assert max(figures.psnrs) < 90
    if setting.attention == "sparse":
        assert figures.skipped > 0.1
    elif "Quantize auto" in name:
        assert all(psnr > line - 1 for psnr, line in zip(figures.psnrs, MEASURED[LINE], strict=True))


@pytest.mark.parametrize("name", cases(["Quantize fp8", "Quantize int8"], in_ci=["Quantize fp8"]))
def test_a_scale_that_is_wrong_by_a_tenth_in_one_layer_fails_the_floor(cpu_with_libraries, models, name):
    for variant, _ in CASES:
        weights = load_file(models / "diffusion_models" / model_name(variant))
        weights["blocks.1.self_attn.o.weight"] = 1.1 * weights["blocks.1.self_attn.o.weight"]
        save_file(weights, models / "diffusion_models" / model_name(variant, f"wrong for {name}"))
    wrong = replace(SETTINGS[name], file=f"wrong for {name}")
    assert not holds_its_floor(name, measure(cpu_with_libraries, wrong, CASES))


@pytest.mark.long
def test_a_lora_at_four_fifths_of_its_strength_fails_the_floor(cpu_with_libraries):
    name = "fp8_scaled file, Quantize auto, Attention auto"
    assert not holds_its_floor(name, measure(cpu_with_libraries, replace(SETTINGS[name], lora=0.8), CASES))


REWRITTEN = {
    "INT8 and 8-bit attention": Setting(quantize="int8", attention="8bit", compiled=False),
    "INT8": Setting(quantize="int8"),
    "FP8": Setting(quantize="fp8"),
    "comfy-kitchen's INT8": Setting(compiled=False, matmul="kitchen_int8"),
    "sparse attention in stock blocks": Setting(attention="sparse", compiled=False),
}


@pytest.mark.parametrize("setting", cases(REWRITTEN, ["INT8 and 8-bit attention", "sparse attention in stock blocks"]))
def test_no_way_of_writing_the_weights_moves_the_picture_by_2_db(cpu_with_libraries, setting):
    twins = [twin for twin in TWINS if twin != "bad_layer"]
    figures = measure(cpu_with_libraries, setting, [(twin, Scene(0, clip_for(setting))) for twin in twins])
    plain, *others = figures.psnrs
    assert plain < 70 and others == pytest.approx([plain] * len(others), abs=2)
    if setting.attention == "sparse":
        assert figures.skipped > 0.1 and plain > MEASURED["Attention sparse"][0] - MARGIN_DB
    assert not any(sampler["in_16_bits"] for sampler in figures.blocks)


def test_a_block_with_a_bad_layer_runs_in_16_bits_as_under_keep_blocks(cpu_with_libraries):
    setting, case = SETTINGS["Quantize int8, uncompiled"], [("bad_layer", Scene(0, SHORT_CLIP))]
    found, kept = (measure(cpu_with_libraries, replace(setting, keep_blocks=blocks), case) for blocks in ("", "2"))
    assert [sampler["in_16_bits"] for sampler in found.blocks] == [[BAD_BLOCK]] * 2
    assert found.psnr == pytest.approx(kept.psnr, abs=0.01) and found.psnr > 58


@pytest.mark.long
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("twin", TWINS)
def test_on_every_twin_and_job_balanced_loses_at_most_1_db_against_stock_and_fastest_3(
    cpu_with_libraries, twin, schedule
):
    scenes = [(twin, Scene(seed, LONG_CLIP, style)) for seed, style in enumerate(("usual", "small"))]
    names = LINE, "fp8_scaled file, Quantize auto, all-INT8 kernel", "fp8_scaled file, Quantize auto, Attention sparse"
    reference, *settings = (replace(each, **SCHEDULES[schedule]) for each in (REFERENCE, *map(SETTINGS.get, names)))
    stock, balanced, fastest = (measure(cpu_with_libraries, each, scenes, reference).psnr for each in settings)
    assert balanced > stock - 1 and fastest > stock - 3


def test_the_lora_turns_the_light_to_evening(cpu_with_libraries):
    assert measure(cpu_with_libraries, REFERENCE, CASES, None).psnr > 29
    assert all(score(scene.frames()[-1:], at_evening(scene.frames())[-1:]).psnr < 20 for _, scene in CASES)


@pytest.mark.long
def test_stock_comfyui_carries_the_first_frame_through_the_clip_as_the_prompt_says(studio):
    scenes = [Scene(seed, CPU_CLIP if "--cpu" in studio.flags else GPU_CLIP) for seed in range(len(PROMPTS))]
    figures = measure(studio, replace(REFERENCE, lora=0), [("plain", scene) for scene in scenes], None)
    print(figures)
    assert min(figures.psnrs) > 27
    # What a model would reach that only held its first frame.
    assert all(score(true, true[:1].expand_as(true)).psnr < 19 for true in (scene.frames() for scene in scenes))


@pytest.mark.parametrize("twin", ["outliers", "offsets", "scaled_heads"])
def test_a_twin_is_the_same_function(monkeypatch, twin):
    plain = load_file(WEIGHTS / "transformer.safetensors"), load_file(WEIGHTS / "lora.safetensors")
    noisy, image = torch.randn(2, 1, 16, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    prompt, linear = embedding(PROMPTS[0])[None, : transformer.PROMPT_TOKENS], transformer._linear

    def run(*files):
        def watched(weights, layer, x):
            inputs[layer] = x.flatten(0, -2).norm(dim=0)
            return linear(weights, layer, x)

        inputs = {}
        monkeypatch.setattr(transformer, "_linear", watched)
        weights = training.with_lora(*({name: t.float() for name, t in file.items()} for file in files), 3.0)
        with torch.no_grad():
            return transformer.velocity(weights, noisy, image, torch.tensor([0.9]), prompt), inputs

    (expected, usual), (actual, hard) = run(*plain), run(*TWINS[twin](*plain))
    assert relative_error(actual, expected) < (5e-3 if twin == "offsets" else 2e-3)  # fp16 rounds its large biases
    gains = {layer: hard[layer] / usual[layer] for layer in usual if "attn" in layer or layer == "ffn.0"}
    assert gains["self_attn.o"].max() > 10
    if twin == "outliers":
        for gain in gains.values():
            assert dict(enumerate(gain.tolist())) == pytest.approx(
                dict.fromkeys(range(len(gain)), 1) | FACTORS, rel=0.05
            )


def test_the_committed_weights_stay_under_16_mb():
    assert sum(file.stat().st_size for file in WEIGHTS.iterdir()) < 16e6


@pytest.mark.long
def test_the_training_script_writes_files_like_the_committed_ones(tmp_path, monkeypatch):
    clip = Clip(80, 80, 5)
    monkeypatch.setattr(training, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(training, "CROPS", [(Clip(16, 16, 5), 2)])
    monkeypatch.setitem(training.DESIGNS, "first", replace(training.DESIGNS["first"], clips=[(clip, 1, 1)] * 3))
    monkeypatch.setattr(sys, "argv", ["train", str(tmp_path), "--seconds", "0.3", "0.3", "0.3", "--scenes", "0"])
    training.main()
    for file in WEIGHTS.iterdir():
        made, committed = (load_file(folder / file.name) for folder in (tmp_path, WEIGHTS))
        assert {name: t.shape for name, t in made.items()} == {name: t.shape for name, t in committed.items()}
        assert all(tensor.isfinite().all() for tensor in made.values())


def test_the_demo_writes_both_videos_side_by_side_with_their_figures(studio, tmp_path, capsys):
    on_cpu = "--cpu" in studio.flags
    clip = Clip(128, 96, 9) if on_cpu else GPU_CLIP
    path = demo(studio, Scene(0, clip), tmp_path)
    video, figures = frames(path), json.loads(path.with_suffix(".json").read_text())
    assert (len(video), video[0].shape[1]) == (clip.length, 3 * clip.width)
    assert 42 < figures["psnr"] < 60
    assert figures["against_stock"]["times_as_fast"] > 0
    said = capsys.readouterr().out
    assert f"8-bit weights, compiled, {'exact' if on_cpu else '8-bit'} attention" in said
