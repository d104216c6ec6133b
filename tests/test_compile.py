"""The Compile node, on a real server with AOTInductor really running."""

import pytest
from studio import Graphs, compile_, fuse, quantize, stock

from harness.client import PromptError

pytestmark = pytest.mark.core

SETTINGS = {
    "one token": {"size": (16, 16, 1)},
    "one row": {"size": (16, 96, 5)},
    "odd latent height and width": {"size": (72, 40, 5)},
    "640x360": {"size": (640, 360, 1)},
    "cfg makes a batch of 2": {"cfg": 3.5},
    "batch of 3": {"batch": 3},
    "long prompt": {"prompt_tokens": 1300},
    "prompt of one token": {"prompt_tokens": 1},
    "chunks, the last of one token": {"size": (17 * 16, 241 * 16, 1), "steps": 1},
}


def packages(cache):
    return {path: path.stat().st_mtime_ns for path in cache.iterdir()}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_matches_stock_at_every_size(studio, settings):
    reference = studio.sample([], **settings)
    guidance = settings.get("cfg", 1)  # it multiplies any difference
    plain = studio.sample([compile_()], **settings)
    assert plain.distance(reference) < studio.rounding * guidance
    assert "AOTInductor" in plain.text("compile")
    assert "stock code" not in plain.text("compile")
    assert 0.002 < studio.sample([quantize(), compile_()], **settings).distance(reference) < 0.05 * guidance


@pytest.mark.long
def test_matches_stock_in_fp16_on_a_cpu_too(cpu):
    half = stock("ModelComputeDtype", dtype="fp16")
    reference = cpu.sample([half])
    assert 0 < cpu.sample([half, compile_()]).distance(reference) < 3e-3
    assert 0 < cpu.sample([compile_(), half]).distance(reference) < 3e-3


@pytest.mark.smoke
def test_a_new_size_lora_strength_or_expert_compiles_nothing(studio, cache):
    videos = [studio.sample([fuse("lightx2v"), quantize(), compile_()])]
    before = packages(cache)
    videos += [
        studio.sample([fuse("lightx2v", 3.0), quantize(), compile_()]),
        studio.sample([fuse("lightning"), quantize(), compile_()]),
        studio.sample([quantize(), compile_()]),
        studio.sample([fuse("lightx2v"), quantize(), compile_()], model="low"),
    ]
    assert all(video.distance(videos[0]) > 0.05 for video in videos[1:])
    videos.append(studio.sample([quantize(), compile_(backend="auto")], model="fp8_scaled", size=(112, 80, 13)))
    assert all(video.graphs() == Graphs("aoti", loaded=3) for video in videos[1:])
    assert packages(cache) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ('{"inductor.optimize_linear_epilogue": false}', "'optimize_linear_epilogue' is not .* nearest valid one is '"),
        ('{"cpp.cxx": "/bin/false"}', "'cpp.cxx' is not allowed"),
    ],
)
def test_bad_options_fail_on_the_node_before_any_compile(cpu, cache, options, cause):
    before = packages(cache)
    with pytest.raises(PromptError, match=f"node compile: options: {cause}"):
        cpu.sample([compile_(options=options)])
    assert packages(cache) == before


@pytest.mark.long
def test_the_max_preset_compiles_its_own_packages_and_matches_stock(cpu):
    options = "{'options': {'inductor.max_autotune_gemm_backends': 'ATEN'}, 'dynamic': True}"
    video = cpu.sample([compile_(preset="max", options=options)])
    assert video.distance(cpu.sample([])) < cpu.rounding
    assert video.graphs() == Graphs("aoti", compiled=3)
    for fact in ("max_autotune=True", "epilogue_fusion=False", "max_autotune_gemm_backends=ATEN"):
        assert fact in video.text("compile")


@pytest.mark.gpu
def test_the_gpu_server_has_dynamic_vram_and_names_its_attention_kernel(gpu):
    assert "DynamicVRAM support detected" in gpu.log
    assert "default kernel" not in gpu.sample([compile_()]).text("compile")
