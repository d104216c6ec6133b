"""The Compare node, on a real server."""

import json
import time

import av
import pytest
import torch
from safetensors.torch import load_file

from harness.client import PromptError
from harness.graph import Graph
from harness.small_wan.scenes import Clip, Scene
from wansprint.util.quality import Scores, score

pytestmark = pytest.mark.core

VIDEO = Scene(0, Clip(96, 80, 5)).frames()


def noisy(video, deviation):
    return (video + deviation * torch.randn(video.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)


def prompt(studio, reference, candidate, **inputs):
    graph = Graph()
    a, b = (graph.add("HarnessLoadFrames", name=studio.put_frames(video)) for video in (reference, candidate))
    graph.add("WanSprintCompare", "compare", reference=a, candidate=b, **inputs)
    graph.add("PreviewAny", "json", source=["compare", 1])
    return graph


def figures(result):
    return json.loads(result.text("json"))


def test_the_figures_are_those_of_the_definitions(studio):
    from kornia.metrics import psnr, ssim

    candidate = noisy(VIDEO, torch.tensor([0.01, 0.0, 0.02, 0.05, 0.03]).view(-1, 1, 1, 1))
    x, y = (video.movedim(-1, 1).double() for video in (VIDEO, candidate))
    similarity = ssim(x, y, 11, eps=0, padding="valid").mean((1, 2, 3))
    expected = {"psnr": psnr(x, y, 1), "ssim": similarity.mean(), "worst_frame": 3}
    expected |= {"worst_frame_psnr": psnr(x[3], y[3], 1), "worst_frame_ssim": similarity[3]}
    result = studio.run(prompt(studio, VIDEO, candidate))
    assert figures(result) == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-4)
    assert result.text("compare").splitlines()[:2] == [
        "They differ visibly. Judge by eye whether it matters.",
        f"PSNR {expected['psnr']:.1f} dB, SSIM {expected['ssim']:.4f}.",
    ]


@pytest.mark.smoke
def test_equal_videos_get_100_and_a_cached_node_still_shows_it(studio):
    graph = prompt(studio, VIDEO, VIDEO)
    for _ in range(2):
        # ComfyUI 0.16.3 gives a cached node's output only to a prompt with a client.
        result = studio.wait(studio.queue(graph, client_id="test"))
        assert [figures(result)[name] for name in ("psnr", "ssim", "worst_frame")] == [100, 1, 0]
        assert result.text("compare").startswith("Identical.\nPSNR 100.0 dB")


def test_the_output_and_the_players_file_hold_both_and_their_difference(cpu):
    dark, light = torch.full((3, 32, 48, 3), 0.2), torch.full((3, 32, 48, 3), 0.3)
    graph = prompt(cpu, dark, light, fps=29.97)
    expected = torch.cat([dark, light, torch.full_like(dark, 0.8)], 2)
    wanted = graph.add("HarnessLoadFrames", name=cpu.put_frames(expected))
    graph.add("WanSprintCompare", "check", reference=wanted, candidate=["compare", 0])
    result = cpu.run(graph)
    assert result.output("check")["comparison"][0]["psnr"] == 100
    with av.open(str(cpu.file(result.output("compare")["comparison"][0]["file"]))) as container:
        assert float(container.streams.video[0].average_rate) == pytest.approx(29.97, abs=0.01)
        played = torch.stack([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in container.decode()])
    assert (played / 255 - expected).abs().max() < 0.02


def test_the_wide_video_is_made_only_for_a_node_that_takes_it(cpu):
    graph = prompt(cpu, VIDEO, VIDEO / 2)
    cpu.run(graph)
    graph.add("HarnessSaveFrames", "frames", images=["compare", 0])
    assert load_file(cpu.run(graph).output("frames")["path"][0])["frames"].shape == (5, 80, 3 * 96, 3)


@pytest.mark.long
def test_it_needs_little_ram_beside_the_videos_and_can_be_cancelled_while_it_writes(cpu):
    video = torch.rand(120, 480, 480, 3)
    graph = prompt(cpu, video, video / 2)
    folder = cpu.base / "temp"
    before, files = cpu.process.memory_info(), {*folder.glob("*")}
    prompt_id = cpu.queue(graph)
    while {*folder.glob("*")} == files:
        time.sleep(0.01)
    now = cpu.process.memory_info()
    cpu.request("/interrupt", {})
    assert cpu.wait(prompt_id).events["execution_interrupted"]["node_id"] == "compare"
    assert (now.rss - now.shared) - (before.rss - before.shared) < video.nbytes / 2
    assert {*folder.glob("*")} == files


@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (2, 7, 13, 1), (1, 33, 31, 4), (1, 5, 6001, 3)], ids=str)
def test_any_size_and_any_kind_of_image_is_compared(cpu, shape):
    result = cpu.run(prompt(cpu, torch.ones(shape), torch.full((*shape[:3], 3), 0.9)))
    assert figures(result)["psnr"] == pytest.approx(20, abs=1e-3)


@pytest.mark.parametrize(
    ("candidate", "said"),
    [
        (VIDEO[:1], "reference is 96×80 with 5 frames, and candidate is 96×80 with 1 frame. "),
        (VIDEO[:, :64], "reference is 96×80 with 5 frames, and candidate is 96×64 with 5 frames. "),
        (VIDEO[:0], "candidate holds no frames"),
        (VIDEO.index_fill(0, torch.tensor([2]), float("nan")), "Frame 2 of candidate holds NaN"),
    ],
    ids=["length", "size", "empty", "NaN"],
)
def test_what_cannot_be_compared_is_named(cpu, candidate, said):
    with pytest.raises(PromptError, match=f"node compare: {said}"):
        cpu.run(prompt(cpu, VIDEO, candidate))


def test_the_verdict_goes_by_the_worst_frame():
    deviations = (0, 0.005, 0.02, 0.06, 0.3)
    starts = ["Identical", "The same to the eye", "Very close", "They differ visibly", "Very different"]
    assert all(map(str.startswith, (score(VIDEO, noisy(VIDEO, each)).verdict for each in deviations), starts))
    assert "some frames" in Scores(35, 0.99, 4, 15, 0.5).verdict
    shown_as_30 = Scores(35, 0.99, 4, 29.97, 0.9)
    assert shown_as_30.is_close and shown_as_30.verdict == Scores(35, 0.99, 4, 31, 0.9).verdict


def test_another_seed_gives_the_figure_a_scale(cpu):
    def text(candidate, other):
        graph = prompt(cpu, VIDEO, candidate)
        graph["compare"]["inputs"]["other_seed"] = graph.add("HarnessLoadFrames", name=cpu.put_frames(other))
        return cpu.run(graph).text("compare")

    moved = text(VIDEO * 0.9, VIDEO * 0.6)
    assert "Another seed changes the video 4.0 times as much" in moved and "any rounding moves details" in moved
    assert "about as much as two seeds do" in text(VIDEO * 0.6, VIDEO * 0.6)
    assert "the same video as the reference" in text(VIDEO * 0.9, VIDEO)
    with pytest.raises(PromptError, match="other_seed is 96×80 with 2 frames"):
        text(VIDEO, VIDEO[:2])
