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
from harness.small_wan.outliers import FACTORS, with_outliers
from harness.small_wan.scenes import CPU_CLIP, GPU_CLIP, PROMPTS, Clip, Scene, at_evening
from harness.small_wan.text import embedding
from harness.small_wan.training import __main__ as training
from harness.small_wan.training import transformer
from harness.small_wan.yardstick import LINE, REFERENCE, SETTINGS, measure
from wansprint.util.quality import relative_error, score

SHORT_CLIP = Clip(256, 128, 13)
CASES = [("plain", Scene(0, SHORT_CLIP)), ("hard", Scene(1, SHORT_CLIP))]
# The PSNR of those cases on a CPU, in dB. `scripts/test --full -n0 -s -k floor` prints them.
MEASURED = {
    LINE: (46.1, 44.0),
    "Attention exact": (100, 100),
    "Attention auto": (100, 100),
    "Attention 8bit": (62.5, 60.7),
    "Attention 8bit, INT8 kernel": (71.2, 69.6),
    "Attention 8bit, all-INT8 kernel": (66.9, 62.7),
    "Attention 8bit, INT8 and FP8 kernel": (62.5, 60.7),
    "Attention 8bit, FP8 kernel with fp16 sums": (63.1, 60.3),
    "Attention 8bit, Hopper kernel": (63.0, 59.8),
    "Attention sparse, tolerance 0.25": (46.9, 43.5),
    "Attention sparse": (53.6, 52.1),
    "Quantize int8": (61.6, 58.4),
    "Quantize int8, uncompiled": (61.8, 59.5),
    "Quantize int8, Attention 8bit": (59.0, 56.6),
    "Quantize int8, Attention sparse": (53.1, 47.0),
    "Quantize fp8": (50.2, 47.9),
    "Quantize fp8, uncompiled": (49.7, 48.5),
    "Quantize fp8, first and last block kept": (52.2, 50.1),
    "Quantize fp8, Attention 8bit": (49.9, 46.8),
    "Quantize fp8, Attention sparse": (48.4, 46.6),
    "Quantize auto, Attention auto": (61.6, 58.4),
    "fp8_scaled file, Quantize fp8, Attention auto": (47.2, 45.4),
    "fp8_scaled file, Quantize auto, all-INT8 kernel": (50.9, 47.9),
    "fp8_scaled file, Quantize auto, Attention sparse": (49.0, 45.4),
    "fp8_scaled file, comfy-kitchen's INT8": (50.8, 45.3),
    "fp8_scaled file, comfy-kitchen's FP8": (46.8, 44.2),
    "fp8_scaled file, Quantize auto, Attention auto": (51.3, 48.0),
}
MARGIN_DB = 3.0
# Each kind of loss once, and what the examples set.
IN_CI = ["Attention 8bit", "Attention sparse", "Quantize fp8"]
IN_CI += ["fp8_scaled file, Quantize auto, Attention auto"]


def holds_its_floor(name, figures):
    print(name, [round(psnr, 1) for psnr in figures.psnrs])
    return all(psnr > measured - MARGIN_DB for psnr, measured in zip(figures.psnrs, MEASURED[name], strict=True))


@pytest.mark.parametrize("name", cases(list(SETTINGS), IN_CI))
def test_a_setting_holds_its_floor(cpu_with_libraries, name):
    figures = measure(cpu_with_libraries, SETTINGS[name], CASES)
    assert holds_its_floor(name, figures), figures
    if max(MEASURED[name]) < 100:  # or the setting did nothing
        assert max(figures.psnrs) < 90
    if "Quantize auto" in name:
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


def test_the_variant_with_outliers_is_the_same_function(monkeypatch):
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

    (expected, usual), (actual, hard) = run(*plain), run(*with_outliers(*plain))
    assert relative_error(actual, expected) < 2e-3
    for layer in [layer for layer in usual if "attn" in layer or layer == "ffn.0"]:
        gain = hard[layer] / usual[layer]
        assert dict(enumerate(gain.tolist())) == pytest.approx(dict.fromkeys(range(len(gain)), 1) | FACTORS, rel=0.05)


def test_the_committed_weights_stay_under_16_mb():
    assert sum(file.stat().st_size for file in WEIGHTS.iterdir()) < 16e6


@pytest.mark.long
def test_the_training_script_writes_files_like_the_committed_ones(tmp_path, monkeypatch):
    clip = Clip(80, 80, 5)
    monkeypatch.setattr(training, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(training, "CROPS", [(Clip(16, 16, 5), 2)])
    monkeypatch.setattr(training, "CLIPS", [(clip, 1, 1)] * 3)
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
