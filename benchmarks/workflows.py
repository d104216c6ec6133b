"""The files and other packs' nodes that users bring, at the 14B model's size, beside stock ComfyUI.

Prints one JSON line for each figure. The parts `patches` and `gguf` need OTHER_PACKS. Needs 50 GB of disk.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from files import write_encoder, write_expert, write_lora, write_q4
from job import SIZES, TINY_SIZES, Side, VideoSize, prompt, stock, wansprint
from memory import Peaks, vram_in_use

from harness import random_wan
from harness.graph import Graph, Link
from harness.server import Server, with_optional_libraries
from wansprint.lora.file import read_lora
from wansprint.lora.match import match_lora

SMALL_CARD_GIB = 12


def report(name: str, **figures: object) -> None:
    print(json.dumps({"of": name, **{key: round(v, 3) if isinstance(v, float) else v for key, v in figures.items()}}))


def with_nag(side: Side) -> Side:
    def chain(graph: Graph, model: Link, lora: str, strength: float) -> Link:
        model, negative = side(graph, model, lora, strength), graph.random_inputs((16, 16, 1))[1]
        return graph.add("WanVideoNAG", model=model, conditioning=negative, nag_scale=11.0, nag_alpha=0.25, nag_tau=2.5)

    return chain


def with_sage(side: Side) -> Side:
    def chain(graph: Graph, model: Link, lora: str, strength: float) -> Link:
        return graph.add("PathchSageAttentionKJ", model=side(graph, model, lora, strength), sage_attention="auto")

    return chain


def unquantized(graph: Graph, model: Link, lora: str, strength: float) -> Link:
    return graph.attention(graph.compile(graph.fuse(model, lora, strength)))


@dataclass
class Bench:
    work: Path
    size: random_wan.Size
    video: VideoSize
    device: str

    @property
    def models(self) -> Path:
        return self.work / "models"

    def serve(self, *flags: str, packs: bool = False) -> Server:
        base = Path(tempfile.mkdtemp(dir=self.work))
        flags += ("--use-pytorch-cross-attention", *(["--cpu"] if self.device == "cpu" else []))
        environment = {"WANSPRINT_CACHE": str(self.work / "cache"), **(with_optional_libraries() if packs else {})}
        return Server(base, self.models, flags, environment, Path(os.environ["OTHER_PACKS"]) if packs else None)

    def step(self, server: Server, name: str, side: Side, idle: int, gguf: bool = False) -> None:
        def run(size: VideoSize, steps: int) -> list[float]:
            graph = prompt(side, size, (steps,))
            for node in graph.values():
                if gguf and node["class_type"] == "UNETLoader":
                    node.update(class_type="UnetLoaderGGUF", inputs={"unet_name": "high.gguf"})
            return server.run(graph).output("report")["steps"]

        run((16, 16, 1), 1)  # so that the compiling processes are gone
        with Peaks(server.process, idle) as peaks:
            _, *steps = run(self.video, 3)
        report(name, step_s=statistics.median(steps), vram_gib=peaks.vram, private_ram_gib=peaks.private_ram)

    def lora(self) -> None:
        shapes = random_wan.shapes(self.size)
        for rank in (32, 64, 128):
            write_lora(path := self.work / f"rank {rank}.safetensors", self.size, 0, rank)
            before, start = psutil.Process().memory_info().rss, time.perf_counter()
            match = match_lora(read_lora(path), shapes)
            seconds, grown = time.perf_counter() - start, psutil.Process().memory_info().rss - before
            report(path.name, file_gib=path.stat().st_size / 2**30, read_s=seconds, mapped_ram_gib=grown / 2**30)
            del match
            path.unlink()

    def patches(self) -> None:
        write_expert(self.models, "high", self.size, 0, self.device)
        patches = {"Wan NAG": with_nag} | ({"Sage patch": with_sage} if self.device == "cuda" else {})
        for side in (wansprint, stock):
            idle = vram_in_use()
            with self.serve(packs=True) as server:
                self.step(server, side.__name__, side, idle)
                for name, patched in patches.items():
                    self.step(server, f"{side.__name__} with {name}", patched(side), idle)

    def gguf(self) -> None:
        write_q4(self.models, "high", self.size)
        cards: dict[str, tuple[str, ...]] = {"the whole card": ()}
        if self.device == "cuda":
            cards[f"{SMALL_CARD_GIB} GiB"] = (
                "--reserve-vram",
                str(torch.cuda.mem_get_info()[1] / 2**30 - SMALL_CARD_GIB),
            )
        for card, flags in cards.items():
            for sides in ((unquantized, wansprint), (stock,)):
                idle = vram_in_use()
                with self.serve(*flags, packs=True) as server:
                    for side in sides:
                        self.step(server, f"Q4_K on {card}, {side.__name__}", side, idle, gguf=True)

    def save(self) -> None:
        write_expert(self.models, "high", self.size, 0, self.device)
        graph, idle = Graph(), vram_in_use()
        model = graph.quantize(graph.fuse(graph.load("high.safetensors"), "high.safetensors", 3.0))
        graph.add("WanSprintSave", "save", model=model, filename_prefix="baked")
        with self.serve() as server, Peaks(server.process, idle) as peaks:
            result = server.run(graph)
        server.file(result.output("save")["files"][0]).unlink()
        figures = {"vram_gib": peaks.vram, "private_ram_gib": peaks.private_ram}
        report("save", seconds=result.seconds, **figures, text=result.text("save"))

    def encoder(self) -> None:
        path = write_encoder(self.models, self.size is random_wan.FULL)
        for name in ("fp16", "INT8"):
            idle, seconds = vram_in_use(), []
            with self.serve() as server, Peaks(server.process, idle) as peaks:
                for text in ("a warm-up", "soft light", "a slow camera"):
                    graph = Graph()
                    clip = graph.add("HarnessTinyTextEncoder", clip_name=path.name, type="wan", device="default")
                    clip = graph.add("WanSprintQuantizeTextEncoder", clip=clip) if name == "INT8" else clip
                    graph.add("HarnessEncode", "encode", clip=clip, text=text, file=str(self.work / "embedding"))
                    seconds.append((result := server.run(graph)).seconds)
            figures = {"loaded_gib": result.output("encode")["loaded"][0] / 2**30, "vram_gib": peaks.vram}
            report(name, load_and_encode_s=statistics.median(seconds[1:]), **figures, private_ram_gib=peaks.private_ram)
        path.unlink()


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["lora", "patches", "gguf", "save", "encoder"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try the benchmark itself")
    parser.add_argument("--work", type=Path, help="keep the model files and logs in this folder, and reuse the files")
    args = parser.parse_args()
    if {"patches", "gguf"} & set(args.parts) and "OTHER_PACKS" not in os.environ:
        parser.error("set OTHER_PACKS to a folder with ComfyUI-GGUF and ComfyUI-KJNodes, or choose other --parts")
    with tempfile.TemporaryDirectory() as folder:
        (work := args.work.resolve() if args.work else Path(folder)).mkdir(exist_ok=True)
        setting = (
            (random_wan.TINY, TINY_SIZES["480p"], "cpu") if args.tiny else (random_wan.FULL, SIZES["480p"], "cuda")
        )
        for part in args.parts:
            getattr(Bench(work, *setting), part)()


if __name__ == "__main__":
    main()
