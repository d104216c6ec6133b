"""Each setting's video against that of stock ComfyUI in 16 bits, in the official template's two jobs."""

import functools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..graph import Graph, Link
from ..server import Server
from .files import TEXT_ENCODER, TEXT_TO_VIDEO, VAE, lora_name, model_name
from .job import start_image, write_start_image
from .scenes import NEGATIVE, Scene, at_evening

STRENGTHS, SHIFT = (3.0, 1.0), 5.0

Case = tuple[str, Scene]
"""A variant and a scene."""


@dataclass(frozen=True)
class Setting:
    file: str = "fp16"
    stock: bool = False
    """With stock's LoRA loader, and none of our nodes."""
    lora: float = 1.0
    """A factor on both strengths."""
    steps: int = 4
    cfg: float = 1.0
    quantize: str | None = None
    keep_blocks: str = ""
    compiled: bool = True
    attention: str | None = None
    tolerance: float = 0.0
    kernel: str | None = None
    """The only 8-bit kernel that may run, by its name in `backends`. A CPU runs its arithmetic in PyTorch."""
    matmul: str | None = None
    """In place of `quantize`: the kernel that `auto` is to find fastest."""
    sol_attn: float | None = None
    """comfy-kitchen's sparse attention as ComfyUI's node sets it, with this tau."""
    keeps_first_frame: bool = False
    quality: str | None = None
    """With `stock`: Optimize stands before stock's LoRA loader, and our VAE decodes."""
    patch: str | None = None
    """One of the helper node's."""
    sampler: str = "euler"
    forecast: float | None = None
    """The Forecast node's tolerance."""
    easycache: float | None = None
    """EasyCache's threshold. Its other settings are the defaults."""
    counts_calls: bool = False

    def model(self, graph: Graph, variant: str, strength: float) -> Link:
        model = graph.load(model_name(variant, self.file))
        if self.quality:
            model = graph.optimize(model, quality=self.quality)
        if self.lora:
            model = (graph.stock_lora if self.stock else graph.fuse)(model, lora_name(variant), self.lora * strength)
        if self.quantize:
            model = graph.quantize(model, format=self.quantize, keep_blocks=self.keep_blocks)
        if self.matmul:
            model = graph.add("HarnessQuantizeWithFastest", model=model, kernel=self.matmul)
        if self.compiled and not self.stock:
            model = graph.compile(model)
        if self.attention:
            model = graph.attention(model, mode=self.attention, tolerance=self.tolerance)
        if self.kernel:
            model = graph.add("HarnessOnlyKernel", model=model, kernel=self.kernel)
        if self.attention == "sparse" or self.quality == "fastest":
            model = graph.add("HarnessAudit", model=model)
        if self.forecast is not None:
            model = graph.add("WanSprintForecast", model=model, tolerance=self.forecast)
        if self.easycache:
            defaults: dict[str, Any] = {"start_percent": 0.15, "end_percent": 0.95, "verbose": False}
            model = graph.add("EasyCache", model=model, reuse_threshold=self.easycache, **defaults)
        if self.counts_calls:
            model = graph.add("HarnessCountCalls", model=model)
        if self.patch:
            model = graph.add("HarnessPatch", model=model, patch=self.patch)
        model = graph.add("ModelSamplingSD3", model=model, shift=SHIFT)
        if self.sol_attn is not None:
            model = graph.add(
                "HarnessSolAttn", model=model, tau=self.sol_attn, density=0.0, keeps_first_frame=self.keeps_first_frame
            )
        return model


SCHEDULES: dict[str, dict[str, Any]] = {"4 steps": {}, "20 steps": {"lora": 0.0, "steps": 20, "cfg": 3.5}}
"""The template's job with the Lightx2v LoRAs and without, as changes to a setting."""
REFERENCE = Setting(stock=True)
LINE = "Stock, fp8_scaled file"
SETTINGS = {
    LINE: Setting("fp8_scaled", stock=True),
    "Attention exact": Setting(attention="exact"),
    "Attention auto": Setting(attention="auto"),
    "Attention 8bit": Setting(attention="8bit"),
    "Attention 8bit, INT8 kernel": Setting(attention="8bit", kernel="WITHOUT_FP8"),
    "Attention 8bit, all-INT8 kernel": Setting(attention="8bit", kernel="ALL_INT8"),
    "Attention 8bit, INT8 and FP8 kernel": Setting(attention="8bit", kernel="WITH_FP8"),
    "Attention 8bit, FP8 kernel with fp16 sums": Setting(attention="8bit", kernel="FP8_FP16_ACC"),
    "Attention 8bit, Hopper kernel": Setting(attention="8bit", kernel="HOPPER"),
    "Attention sparse, tolerance 0.25": Setting(attention="sparse", tolerance=0.25),
    "Attention sparse": Setting(attention="sparse"),
    "Quantize int8": Setting(quantize="int8"),
    "Quantize int8, uncompiled": Setting(quantize="int8", compiled=False),
    "Quantize int8, Attention 8bit": Setting(quantize="int8", attention="8bit"),
    "Quantize int8, Attention sparse": Setting(quantize="int8", attention="sparse"),
    "Quantize fp8": Setting(quantize="fp8"),
    "Quantize fp8, uncompiled": Setting(quantize="fp8", compiled=False),
    "Quantize fp8, first and last block kept": Setting(quantize="fp8", keep_blocks="0, -1"),
    "Quantize fp8, Attention 8bit": Setting(quantize="fp8", attention="8bit"),
    "Quantize fp8, Attention sparse": Setting(quantize="fp8", attention="sparse"),
    "Quantize auto, Attention auto": Setting(quantize="auto", attention="auto"),
    "fp8_scaled file, Quantize fp8, Attention auto": Setting("fp8_scaled", quantize="fp8", attention="auto"),
    "fp8_scaled file, Quantize auto, all-INT8 kernel": Setting(
        "fp8_scaled", quantize="auto", attention="8bit", kernel="ALL_INT8"
    ),
    "fp8_scaled file, Quantize auto, Attention sparse": Setting("fp8_scaled", quantize="auto", attention="sparse"),
    "fp8_scaled file, comfy-kitchen's INT8": Setting("fp8_scaled", compiled=False, matmul="kitchen_int8"),
    "fp8_scaled file, comfy-kitchen's FP8": Setting("fp8_scaled", compiled=False, matmul="kitchen_fp8"),
    "fp8_scaled file, Quantize auto, Attention auto": Setting("fp8_scaled", quantize="auto", attention="auto"),
}
JOBS = {
    LINE: SETTINGS[LINE],
    "Stock on cuDNN": Setting("fp8_scaled", stock=True, patch="cudnn attention"),
    **{quality: Setting("fp8_scaled", stock=True, quality=quality) for quality in ("exact", "balanced")},
    # This leaves out the forecast, which has a benchmark of its own.
    "fastest": Setting("fp8_scaled", stock=True, quality="balanced", attention="sparse"),
}
"""The rows of the README's table."""


@dataclass(frozen=True)
class Figures:
    psnrs: list[float]
    """Of each case."""
    ssim: float
    fell_back: float
    """The share of heads that the guard gave exact attention."""
    skipped: float
    """The share of self-attention's work."""
    head_errors: list[float]
    """Of sparse attention: each head's in each call, over all rows."""
    blocks: list[dict[str, Any]]
    """What each sampler reports of its 8-bit blocks."""
    calls: float
    """How many calls of the model were computed for a video, if the setting counts them."""

    @property
    def psnr(self) -> float:
        return statistics.fmean(self.psnrs)


def measure(server: Server, setting: Setting, cases: Sequence[Case], reference: Setting | None = REFERENCE) -> Figures:
    """Scores a setting against `reference`, or else the true scenes. A next prompt finds the reference cached."""
    graph = Graph()
    loaded = graph.add("VAELoader", vae_name=VAE)
    vae = graph.add("HarnessVaeOnOneDnn", vae=loaded)
    encoder = graph.add("HarnessTinyTextEncoder", clip_name=TEXT_ENCODER, type="wan", device="default")
    is_text_to_video = cases[0][0] == TEXT_TO_VIDEO
    conditions = {scene: _conditions(server, graph, scene, vae, encoder, is_text_to_video) for _, scene in cases}

    def videos(side: Setting | None) -> list[Link]:
        if side is None:
            true = (at_evening(scene.frames()) if setting.lora else scene.frames() for _, scene in cases)
            return [graph.add("HarnessLoadFrames", name=server.put_frames(frames)) for frames in true]
        variants = dict.fromkeys(variant for variant, _ in cases)
        experts = {variant: [side.model(graph, variant, strength) for strength in STRENGTHS] for variant in variants}
        latents = [_sampled(graph, side, experts[variant], conditions[scene], scene.seed) for variant, scene in cases]
        decoder = graph.add("WanSprintVAE", vae=loaded) if side.quality else vae
        return _decoded(graph, latents, decoder, cases[0][1].clip.length)

    pairs = zip(videos(reference), videos(setting), strict=True)
    compares = [graph.add("WanSprintCompare", reference=a, candidate=b)[0] for a, b in pairs]
    logged = len(server.log)
    result = server.run(graph)
    scores = [result.output(node)["comparison"][0] for node in compares]
    reports = result.entry["wansprint"]["nodes"].values() if "wansprint" in result.entry else ()
    guards = [guard for report in reports for guard in report.get("guard", ())]
    skipped = [*map(float, re.findall(r"sol_attn skipped: (\S+)", server.log[logged:]))]
    return Figures(
        [each["psnr"] for each in scores],
        statistics.fmean(each["ssim"] for each in scores),
        statistics.fmean([(guard["recomputed"] + guard["remembered"]) / guard["heads"] for guard in guards] or [0]),
        statistics.fmean(skipped or [guard.get("skipped", 0) for guard in guards] or [0]),
        [*map(float, re.findall(r"error over all rows: (\S+)", server.log[logged:]))],
        [each for report in reports for each in report.get("blocks", ())],
        server.log[logged:].count("computed side") / len(cases),
    )


def _conditions(
    server: Server, graph: Graph, scene: Scene, vae: Link, encoder: Link, is_text_to_video: bool
) -> tuple[Link, ...]:
    """A text-to-video Wan gets the start image too, and ignores it."""
    if not (server.base / "input" / start_image(scene)).exists():
        write_start_image(scene, server.base / "input")
    texts = (scene.caption if is_text_to_video else scene.prompt, NEGATIVE)
    positive, negative = (graph.add("CLIPTextEncode", clip=encoder, text=text) for text in texts)
    image = graph.add("LoadImage", image=start_image(scene))
    inputs = {"positive": positive, "negative": negative, "vae": vae, "start_image": image, "batch_size": 1}
    node, _ = graph.add("WanImageToVideo", None, **inputs, **scene.clip._asdict())
    return tuple([node, output] for output in range(3))


def _sampled(graph: Graph, side: Setting, experts: list[Link], conditions: tuple[Link, ...], seed: int) -> Link:
    *prompts, latent = conditions
    for model, steps in zip(experts, (range(side.steps // 2), range(side.steps // 2, side.steps)), strict=True):
        latent = graph.sampler(model, (*prompts, latent), steps, side.steps, seed, side.cfg, sampler_name=side.sampler)
    return latent


def _decoded(graph: Graph, latents: list[Link], vae: Link, length: int) -> list[Link]:
    """Decodes all in one batch, and returns each clip's frames."""
    batch = functools.reduce(lambda a, b: graph.add("LatentBatch", samples1=a, samples2=b), latents)
    frames = graph.add("VAEDecode", samples=batch, vae=vae)
    return [
        graph.add("ImageFromBatch", image=frames, batch_index=i * length, length=length) for i in range(len(latents))
    ]
