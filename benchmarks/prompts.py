"""The prompts of `video.py`. Each has a new text, picture and seed, so that ComfyUI's cache does not answer."""

import itertools
from typing import Any

from files import EXPERTS
from job import ONE_FRAME, STRENGTHS, TINY_SIZES, VideoSize

from harness.graph import Graph, Link

STOCK, STOCK_AT_BEST = "stock", "stock on cuDNN"
SEEDS = itertools.count(1)
LONG_JOB: dict[str, Any] = {"strength": 0.0, "steps": 20, "cfg": 3.5}
# The steps of the long job, roughly by how often the forecast computes them on the small Wans.
STEPS_BY_NEED = (0, 1, 10, 11, 19, 2, 4, 7, 9, 15, 18, 3, 13, 6, 17, 5, 8, 12, 14, 16)


def image_to_video(
    graph: Graph, vae: Link, size: VideoSize, positive: Link, negative: Link, kind: str = "WanImageToVideo"
) -> tuple[Link, ...]:
    width, height, length = size
    image = graph.add("EmptyImage", width=width, height=height, batch_size=1, color=next(SEEDS))
    inputs = {"width": width, "height": height, "length": length, "batch_size": 1, "start_image": image}
    inputs |= {"end_image": image} if "Last" in kind else {}
    graph.add(kind, "encode", positive=positive, negative=negative, vae=vae, **inputs)
    return tuple(["encode", output] for output in range(3))


def job(
    side: str,
    size: VideoSize,
    strength: float = 1.0,
    loras: str = "",
    int8_on: str | None = None,
    steps: int = 4,
    cfg: float = 1.0,
    calls: int = 40,
) -> Graph:
    """Returns the official workflow, from the text to the mp4. Our sides have Optimize after the loaders.

    `loras` ends the LoRAs' names. `int8_on` names a backend, and sets both that and the format.
    `fastest` computes so many `calls` of the long job.
    """
    graph, seed = Graph(), next(SEEDS)
    vae = graph.add("VAELoader", vae_name="wan.safetensors")
    models = [graph.load(f"{expert}.safetensors") for expert in EXPERTS]
    loader = "HarnessTinyTextEncoder" if size in TINY_SIZES.values() else "CLIPLoader"
    clip = graph.add(loader, clip_name="umt5_fp8.safetensors", type="wan", device="default")
    if STOCK not in side:
        graph.optimize(models[0], "optimize", quality=side, model_low=models[1], vae=vae, clip=clip)
        *models, vae, clip = (["optimize", output] for output in range(4))
    positive = graph.add("CLIPTextEncode", "text", clip=clip, text=f"a slow camera moves {' through light' * seed}")
    negative = graph.add("CLIPTextEncode", clip=clip, text="soft morning")
    *prompts, latent = image_to_video(graph, vae, size, positive, negative)
    sorted_calls = [step for step in STEPS_BY_NEED for _ in ("positive", "negative")]
    halves = range(steps // 2), range(steps // 2, steps)
    for half, expert, model, base in zip(halves, EXPERTS, models, STRENGTHS, strict=True):
        if int8_on:
            model = graph.compile(graph.quantize(model, format="int8"), backend=int8_on)
        if strength:
            model = graph.stock_lora(model, f"{expert}{loras}.safetensors", base * strength)
        if side == STOCK_AT_BEST:
            model = graph.add("HarnessPatch", model=model, patch="cudnn attention")
        if side == "fastest":  # random weights are not sparse, and their path is not smooth
            each_step = "".join(str(sorted_calls[:calls].count(step)) for step in half)
            model = graph.add("HarnessForcedCalls", model=model, calls=each_step)
            model = graph.add("HarnessForcedLists", model=model, name="sparse_lists.pt")
        model = graph.add(
            "HarnessPatch", model=graph.add("ModelSamplingSD3", model=model, shift=5.0), patch="time steps"
        )
        latent = graph.sampler(model, (*prompts, latent), half, steps, seed, cfg, expert)
    graph.add("HarnessReport", "report", samples=latent)
    frames = graph.add("VAEDecode", "decode", samples=latent, vae=vae)
    video = graph.add("CreateVideo", images=frames, fps=16.0)
    graph.add("SaveVideo", "save", video=video, filename_prefix="video", format="auto", codec="auto")
    return with_times(graph, vae)


def round_trip(side: str, size: VideoSize, kind: str = "WanImageToVideo") -> Graph:
    graph = Graph()
    vae = graph.add("VAELoader", vae_name="wan.safetensors")
    vae = vae if side == STOCK else graph.add("WanSprintVAE", "fast", vae=vae)
    positive, negative, _ = graph.random_inputs(ONE_FRAME)
    latent = graph.add("HarnessNoise", samples=image_to_video(graph, vae, size, positive, negative, kind)[2])
    frames = graph.add("VAEDecode", "decode", samples=latent, vae=vae)
    graph.add("PreviewAny", source=graph.add("GetImageSize", image=frames))
    return with_times(graph, vae)


def with_times(graph: Graph, vae: Link) -> Graph:
    """Adds a node of ours that does not run. The history then has every node's time."""
    graph.add("WanSprintVAE", "unused", vae=vae)
    return graph
