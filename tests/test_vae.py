"""WanSprint VAE in a real server, against stock ComfyUI's encoding and decoding."""

import itertools
import time
from typing import NamedTuple

import pytest
import torch
from cases import cases
from safetensors.torch import load_file
from studio import Video, mentions

from harness.client import PromptError
from harness.graph import Graph
from harness.small_wan import files as small_wan
from harness.small_wan.scenes import Clip, Scene
from wansprint.util.quality import relative_error, score

LOADERS = {"2.1": ("VAELoader", "tiny_vae.safetensors"), "2.2": ("HarnessTinyVae", "tiny_vae_22.safetensors")}
LOADERS["trained"] = ("VAELoader", small_wan.VAE)
TILES = {"tile_size": 64, "overlap": 32, "temporal_size": 8, "temporal_overlap": 4}
SEEDS = itertools.count()


class RoundTrip(NamedTuple):
    video: Video
    frames: torch.Tensor


def fast(graph, vae):
    return graph.add("WanSprintVAE", "fast", vae=vae)


def optimized(strict=False):
    def step(graph, vae):
        graph.optimize(graph.load("fp16.safetensors"), "fast", vae=vae, strict=strict)
        return ["fast", 2]

    return step


def patched(name):
    return lambda graph, vae: graph.add("HarnessPatchVae", vae=vae, patch=name)


def random_frames(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(next(SEEDS)))


def prompt(studio, frames, chain, version="2.1", tiled=False):
    graph, (loader, name) = Graph(), LOADERS[version]
    vae = graph.add(loader, vae_name=name)
    for step in chain:
        vae = step(graph, vae)
    kind, settings = ("Tiled", TILES) if tiled else ("", {})
    pixels = graph.add("HarnessLoadFrames", name=studio.put_frames(frames))
    latent = graph.add(f"VAEEncode{kind}", "encode", pixels=pixels, vae=vae, **settings)
    graph.add("SaveLatent", "saved", samples=latent, filename_prefix="latents")
    decoded = graph.add(f"VAEDecode{kind}", "decode", samples=latent, vae=vae, **settings)
    graph.add("HarnessSaveFrames", "frames", images=decoded)
    return graph


def round_trip(studio, *arguments, **settings):
    result = studio.run(prompt(studio, *arguments, **settings))
    return RoundTrip(studio.video(result), load_file(result.output("frames")["path"][0])["frames"])


def assert_same(studio, ours, stock):
    limit = 1e-5 if "--cpu" in studio.flags else 0.06  # bf16 on a GPU
    assert ours.frames.shape == stock.frames.shape
    assert ours.frames.dtype == stock.frames.dtype
    assert ours.video.distance(stock.video) < limit
    assert relative_error(ours.frames, stock.frames) < limit


@pytest.mark.core
@pytest.mark.parametrize("version", ["2.1", "2.2"])
@pytest.mark.parametrize("shape", [(1, 48, 32, 3), (13, 32, 64, 3), (8, 53, 37, 4)], ids=str)
def test_stock_nodes_get_stocks_latents_and_frames(studio, version, shape):
    frames = random_frames(*shape)
    ours = round_trip(studio, frames, [fast], version)
    assert_same(studio, ours, round_trip(studio, frames, [], version))
    ran = ours.video.report("fast")["vae"]
    assert [(each["node"], each["stage"]) for each in ran] == [("encode", "encoding"), ("decode", "decoding")]
    assert all(each["own_kernels"] == ("--cpu" not in studio.flags) for each in ran)
    assert ours.video.codes == []


def test_the_trained_vae_keeps_its_picture_through_optimize(studio):
    frames = Scene(0, Clip(256, 128, 5)).frames()
    ours, stock = (round_trip(studio, frames, chain, "trained") for chain in ([optimized()], []))
    assert len(ours.video.report("fast")["vae"]) == 2
    assert score(stock.frames, ours.frames).psnr > (99 if "--cpu" in studio.flags else 42)
    assert score(frames, ours.frames).psnr > score(frames, stock.frames).psnr - 0.1


def test_the_tiled_nodes_give_the_whole_result_and_say_so(cpu):
    frames = random_frames(13, 96, 96, 3)
    ours, whole = round_trip(cpu, frames, [fast], tiled=True), round_trip(cpu, frames, [])
    assert_same(cpu, ours, whole)
    assert mentions(ours.video.text("fast"), "decode", "no tiles")


PATCHES = {
    "hook": "decoder.head.0 has a hook",
    "forward": "decoder.head.1 runs other code",
    "padding": "padding_mode circular",
    "dilation": "resample.1 has the padding (2, 2)",
    "module": "decoder.head.1 is ReLU",
    "object patch": "decoder.head.1 is patched",
    "weight patch": "decoder.head.2.bias is patched",
    "output": "process_output runs other code",
}


@pytest.mark.parametrize("name", PATCHES)
def test_another_nodes_patch_keeps_its_effect_and_is_named(cpu, name):
    frames = random_frames(5, 32, 32, 3)
    plain, stock = round_trip(cpu, frames, []), round_trip(cpu, frames, [patched(name)])
    assert relative_error(stock.frames, plain.frames) > 0.01
    for chain in ([patched(name), fast], [fast, patched(name)]):
        ours = round_trip(cpu, frames, chain)
        assert_same(cpu, ours, stock)
        assert set(ours.video.codes) == {"stock_vae"}
        assert PATCHES[name] in ours.video.warnings("fast")


def test_pictures_that_are_no_video_are_encoded_one_by_one(cpu):
    frames = random_frames(5, 32, 48, 3)
    ours = round_trip(cpu, frames, [patched("not video"), fast])
    assert_same(cpu, ours, round_trip(cpu, frames, [patched("not video")]))
    assert (ours.video.latents.shape, ours.video.codes) == ((5, 16, 1, 4, 6), [])


def test_another_branchs_weight_patch_does_not_reach_ours(studio):
    frames = random_frames(5, 32, 32, 3)
    plain = round_trip(studio, frames, [])
    other = round_trip(studio, frames, [lambda graph, vae: graph.add("HarnessPatchSharedVae", vae=vae)])
    assert relative_error(other.frames, plain.frames) > 0.1
    ours = round_trip(studio, frames, [fast])
    assert_same(studio, ours, plain)
    assert ours.video.codes == []


@pytest.mark.parametrize(("function", "said"), [("normalize", "normalize is replaced"), ("rearrange", "differ by")])
def test_the_self_check_finds_a_replaced_function(cpu, function, said):
    def replaced(function):
        return lambda graph, vae: graph.add("HarnessReplaceInVae", vae=vae, function=function)

    frames = random_frames(5, 32, 32, 3)
    plain = round_trip(cpu, frames, [fast])
    try:
        ours, stock = (round_trip(cpu, frames, [replaced(function), *chain]) for chain in ([fast], []))
    finally:
        restored = round_trip(cpu, frames, [replaced("none"), fast])
    assert_same(cpu, ours, stock)
    assert relative_error(stock.frames, plain.frames) > 0.01
    assert said in ours.video.warnings("fast")
    assert torch.equal(restored.frames, plain.frames) and restored.video.codes == []


def test_strict_stops_for_a_patched_vae(cpu):
    with pytest.raises(PromptError, match=r"strict is on \(stock_vae\)"):
        round_trip(cpu, random_frames(1, 32, 32, 3), [patched("hook"), optimized(strict=True)])


@pytest.mark.parametrize("step", [fast, optimized(strict=True)], ids=["VAE", "Optimize"])
def test_another_kind_of_vae_passes_through_and_the_node_says_so(cpu, monkeypatch, step):
    monkeypatch.setitem(LOADERS, "other", ("VAELoader", "pixel_space"))
    frames = random_frames(2, 16, 16, 3)
    ours = round_trip(cpu, frames, [step], "other")
    assert torch.equal(ours.frames, round_trip(cpu, frames, [], "other").frames)
    assert mentions(ours.video.text("fast"), "passed on", "PixelspaceConversionVAE")


def test_what_does_not_fit_the_vae_is_named(cpu):
    with pytest.raises(PromptError, match=r"at least 8×8 pixels.*1×4×40×3"):
        round_trip(cpu, random_frames(1, 4, 40, 3), [fast])
    graph = prompt(cpu, random_frames(1, 32, 32, 3), [fast], "2.2")
    size = {"width": 32, "height": 32, "length": 5, "batch_size": 1}
    graph["decode"]["inputs"]["samples"] = graph.add("EmptyHunyuanLatentVideo", **size)
    with pytest.raises(PromptError, match=r"Wan 2.2's VAE takes a video latent with 48 channels.*1×16×2×4×4"):
        cpu.run(graph)


@pytest.mark.parametrize("stage", cases(["encode", "decode"], in_ci=["decode"]))
def test_a_cancel_ends_a_long_video_and_the_next_prompt_is_right(cpu, stage):
    graph = prompt(cpu, random_frames(401 if stage == "encode" else 1, 256, 256, 3), [fast], "trained")
    size = {"width": 512, "height": 512, "length": 1001, "batch_size": 1}
    if stage == "decode":
        graph["decode"]["inputs"]["samples"] = graph.add("EmptyHunyuanLatentVideo", **size)
        del graph["saved"]
    prompt_id = cpu.queue(graph)
    time.sleep(1)
    cpu.request("/interrupt", {})
    assert cpu.wait(prompt_id, timeout=20).events["execution_interrupted"]["node_id"] == stage
    frames = random_frames(5, 32, 32, 3)
    assert_same(cpu, round_trip(cpu, frames, [fast], "trained"), round_trip(cpu, frames, [], "trained"))
