"""Samples a video on a real server from a chain of steps, such as `[fuse("lightning"), quantize(), compile_()]`."""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from harness.client import Result
from harness.graph import Graph
from harness.server import Server
from wansprint.quant.format import CHECKED_ROWS
from wansprint.util.quality import relative_error

RUNS = itertools.count()
# How much larger than its measured value an error may be: 3 dB.
MARGIN = 1.41
# All but 64 are padding. On a CPU, Wan's own 512 would spend most of a tiny video's arithmetic on padding.
PROMPT_TOKENS = 512 if torch.cuda.is_available() else 128


def beside_8_bits(size):
    """Gives the bytes that 8-bit blocks hold beside their values and scales: centres, offsets and checked rows."""
    rows = columns = 9 * size.width + size.feed_forward
    centred = 4 * (rows - size.width) + 2 * (columns - size.feed_forward)
    return size.blocks * (centred + 2 * CHECKED_ROWS * columns)


def fuse(name, strength=1.0, node=None):
    return lambda graph, model: graph.fuse(model, f"{name}.safetensors", strength, node)


def stock_lora(name, strength=1.0):
    return lambda graph, model: graph.stock_lora(model, f"{name}.safetensors", strength)


def optimize(quality="balanced", node="optimize", **inputs):
    return lambda graph, model: graph.optimize(model, node, quality=quality, **inputs)


def quantize(node="quantize", **inputs):
    return lambda graph, model: graph.quantize(model, node, **inputs)


def compile_(node="compile", **inputs):
    return lambda graph, model: graph.compile(model, node, **inputs)


def eager(node="compile", blocks=3):
    """Stands in for `compile_`: it gives our blocks, with nothing compiled or quantized."""
    return quantize(node, keep_blocks=f"0-{blocks - 1}")


def attention(mode, node="attention", **inputs):
    return lambda graph, model: graph.attention(model, node, mode=mode, **inputs)


def forecast(node="forecast", **inputs):
    return lambda graph, model: graph.add("WanSprintForecast", node, model=model, **inputs)


def xformers(enabled=True, node="xformers", **inputs):
    return lambda graph, model: graph.add("WanSprintXformers", node, model=model, enabled=enabled, **inputs)


def executor(mode, node="executor", **inputs):
    return lambda graph, model: graph.add("WanSprintExecutor", node, model=model, mode=mode, **inputs)


def stock(class_type, **inputs):
    return lambda graph, model: graph.add(class_type, model=model, **inputs)


def loader(class_type, output=0, **inputs):
    return lambda graph: [graph.add(class_type, "loader", **inputs)[0], output]


def through(chain, graph, link):
    """Adds the steps after `link`, and gives the last one's output."""
    for step in chain:
        link = step(graph, link)
    return link


def load(graph, model):
    """`model` is a file's name, or a function that adds a loader to the graph."""
    return model(graph) if callable(model) else graph.load(f"{model}.safetensors", "loader")


def patch(name):
    return stock("HarnessPatch", patch=name)


def mentions(text, *facts):
    """Tells whether one line has all these names, causes and numbers, however it is worded around them."""
    patterns = [rf"(?<![\w.]){f}(?![\w]|\.\d)" if isinstance(f, int) else re.escape(f) for f in facts]
    return any(all(re.search(pattern, line) for pattern in patterns) for line in text.splitlines())


class Graphs(NamedTuple):
    """Where a sampler's graphs came from."""

    backend: str | None
    compiled: int = 0
    cached: int = 0
    loaded: int = 0

    @property
    def total(self):
        return self.compiled + self.cached + self.loaded


@dataclass(frozen=True)
class Video:
    latents: Tensor
    result: Result

    def text(self, node):
        return self.result.text(node)

    def report(self, node):
        return self.result.entry["wansprint"]["nodes"][node]

    def warnings(self, node):
        return "\n".join(line["text"] for line in self.report(node)["lines"] if line["level"] == "warning")

    @property
    def codes(self):
        return [warning["code"] for warning in self.result.entry["wansprint"]["warnings"]]

    def graphs(self, node="compile"):
        [facts] = self.report(node)["compile"]
        return Graphs(**facts)

    @property
    def all_text(self):
        return "\n".join(text for output in self.result.entry["outputs"].values() for text in output.get("text", ()))

    def distance(self, reference):
        assert self.latents.shape == reference.latents.shape
        return relative_error(self.latents, reference.latents)


class Studio(Server):
    def __enter__(self):
        super().__enter__()
        self.request("/harness/freeze_heap", {})
        return self

    def pause(self, prompt_id):
        """Waits on the server, since polling takes its time away from the prompt."""
        self.request(f"/harness/wait/{prompt_id}")

    @property
    def rounding(self):
        """How far two right answers may be apart: ComfyUI computes Wan in fp32 on a CPU and in fp16 on a GPU."""
        return 1e-5 if "--cpu" in self.flags else 3e-3

    @property
    def comfyui_version(self):
        return tuple(map(int, self.request("/system_stats")["system"]["comfyui_version"].split(".")))

    def forget(self):
        """Empties ComfyUI's cache. A busy server does that only after the next prompt, so this sends one."""
        self.request("/free", {"free_memory": True})
        self.run({"1": {"class_type": "PreviewAny", "inputs": {"source": next(RUNS)}}})

    def prompt(self, chain, model="fp16", size=(64, 48, 9), cfg=1.0, steps=2, prompt_tokens=PROMPT_TOKENS, batch=1):
        graph = Graph()
        return self.finish(
            graph, load(graph, model), chain, graph.random_inputs(size, batch, prompt_tokens), cfg, steps
        )

    def finish(self, graph, link, chain, conditions, cfg=1.0, steps=2):
        """Adds the chain to the MODEL at `link`, samples, and saves the latents."""
        link = through(chain, graph, link)
        latent = graph.sampler(link, conditions, range(steps), steps, seed=1, cfg=cfg, node="sampler")
        # The sampler stops at the last step anyway. A new value keeps ComfyUI from answering out of its cache.
        graph["sampler"]["inputs"]["end_at_step"] += next(RUNS)
        graph.add("SaveLatent", "saved", samples=latent, filename_prefix="latents")
        return graph

    def in_stages(self, graph, links, ends=(2, 4)):
        """Adds the samplers `stage 0` and so on, each with one of these MODELs and up to its step in `ends`."""
        *prompts, latent = graph.random_inputs((32, 32, 1), prompt_tokens=PROMPT_TOKENS)
        for stage, (link, steps) in enumerate(zip(links, itertools.pairwise([0, *ends]), strict=True)):
            latent = graph.sampler(link, (*prompts, latent), range(*steps), ends[-1], next(RUNS), node=f"stage {stage}")
        graph.add("SaveLatent", "saved", samples=latent, filename_prefix="latents")
        return graph

    def sample(self, chain, **settings):
        return self.video(self.run(self.prompt(chain, **settings)))

    def video(self, result):
        return Video(load_file(self.file(result.output("saved")["latents"][0]))["latent_tensor"], result)
