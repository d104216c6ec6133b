"""A job whose files do not fit the RAM, on a real server: what stays where, what is read, and what is said."""

import itertools
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from studio import mentions
from test_text_encoder import write

from harness import random_wan
from harness.graph import Graph
from harness.random_wan import TINY
from wansprint.util.tensor_file import read_header

pytestmark = pytest.mark.core

TEXTS = itertools.count(1)
MIB = 1 << 20
SIZE = replace(TINY, blocks=12)


@pytest.fixture(scope="module", autouse=True)
def files(models):
    """Each expert's weights take 10.6 MiB of its file, and the encoder's 0.9 MiB. On a CPU only FP8 stays mapped."""
    for seed, expert in enumerate(("high", "low")):
        tensors = random_wan.fp8_scaled(random_wan.model(SIZE, seed, torch.float16))
        save_file(tensors, models / f"diffusion_models/deep_{expert}.safetensors")
    save_file(random_wan.lightx2v(SIZE, 2, rank=2, change=0.1), models / "loras/deep.safetensors")
    tiny = models / "text_encoders/tiny_umt5.safetensors"
    write(models, "mapped", load_file(tiny), json.loads(read_header(tiny, tiny.name)[1]["config"]))


@pytest.fixture
def pc(studio):
    studio.forget()
    yield studio
    studio.request("/harness/pc", {})
    studio.forget()


def job(text, steps=4, with_clip=True):
    """Has two experts with a LoRA each, uncompiled, and the text encoder."""
    graph = Graph()
    clip = graph.add("HarnessTinyTextEncoder", clip_name="mapped fp8_scaled.safetensors", type="wan", device="default")
    high, low = (graph.load(f"deep_{expert}.safetensors") for expert in ("high", "low"))
    graph.optimize(high, "optimize", quality="exact", model_low=low, **({"clip": clip} if with_clip else {}))
    prompt = graph.add("CLIPTextEncode", clip=["optimize", 3] if with_clip else clip, text=text)
    latent = graph.add("EmptyHunyuanLatentVideo", width=32, height=32, length=1, batch_size=1)
    for slot, part in enumerate((range(steps // 2), range(steps // 2, steps))):
        model = graph.stock_lora(["optimize", slot], "deep.safetensors")
        latent = graph.sampler(model, (prompt, prompt, latent), part, steps, seed=1)
    graph.add("SaveLatent", "saved", samples=latent, filename_prefix="latents")
    return graph


def videos(pc, count, **settings):
    """Runs that many videos. Spaces make each text new to ComfyUI's cache, and the same to the tokenizer."""
    for _ in range(count):
        video = pc.video(pc.run(job("soft light" + " " * next(TEXTS), **settings)))
        yield video, pc.request("/harness/pc")


def test_a_share_of_each_expert_stays_on_the_card_so_later_videos_read_nothing_and_are_the_same(pc):
    [(reference, _)] = videos(pc, 1)
    pc.forget()
    pc.request("/harness/pc", {"vram": 20 * MIB, "ram": 19 * MIB})
    (first, cold), _, (last, warm) = videos(pc, 3)
    print(cold, warm)
    assert first.distance(reference) == last.distance(reference) == 0
    assert cold["read"] > 19 * MIB >= warm["in_ram"]
    assert warm["read"] == 0
    assert warm["loaded"][-2:] == pytest.approx([10 * MIB] * 2, rel=0.1)
    assert "waiting for the disk" not in last.all_text


def test_where_even_that_does_not_fit_more_steps_read_no_more_and_the_node_says_what_helps(pc):
    sizes = {"vram": (16 if "--cpu" in pc.flags else 10) * MIB, "ram": 12 * MIB}
    pc.request("/harness/pc", sizes)
    *_, (_, short) = videos(pc, 3)
    *_, (_, long) = videos(pc, 2, steps=8)
    print(short, long)
    assert 2 * MIB < short["read"] == pytest.approx(long["read"], rel=0.1)
    assert long["in_ram"] <= 12 * MIB
    pc.request("/harness/pc", sizes | {"seconds_a_read": 0.15})
    [(slow, _)] = videos(pc, 1, with_clip=False)
    assert mentions(slow.text("optimize"), "waiting for the disk", "do not fit", "MiB", "smaller files", "Load CLIP")
    assert sum(each["waited_s"] for each in slow.report("optimize")["disk"]) >= 1


def test_with_enough_ram_each_expert_gets_the_whole_card(pc):
    pc.request("/harness/pc", {"vram": 20 * MIB, "ram": 50 * MIB})
    (_, cold), (_, warm) = videos(pc, 2)
    assert warm["read"] == 0 and warm["in_ram"] == cold["read"]
    assert min(warm["loaded"][-2:]) > 10.6 * MIB


def test_our_nodes_do_not_run_again_when_comfyuis_cache_is_short_of_ram(cpu, restart, cache):
    if cpu.comfyui_version < (0, 30):
        pytest.skip("this ComfyUI spares no output")
    with restart(cache, ["--cpu", "--cache-ram", "100000"]) as server:
        _, second = (server.run(job(text)) for text in ("soft", "light"))
    prompt = job("light")
    cached = sorted(prompt[node]["class_type"] for node in second.events["execution_cached"]["nodes"])
    assert cached == ["LoraLoaderModelOnly", "LoraLoaderModelOnly", "WanSprintOptimize"]


def test_the_doctor_says_whether_the_workflows_files_fit(cpu):
    graph = job("snow")
    del graph["saved"]
    graph.add("WanSprintDoctor", "doctor")
    assert mentions(cpu.run(graph).text("doctor"), 4, "files", "fit in RAM")
