"""From Queue to the mp4: WanSprint beside stock ComfyUI on real servers, at full size on random weights.

`--plot` draws the timeline of a saved run, and needs no GPU.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from files import write_encoder, write_files, write_fp16_loras
from job import SIZES, TINY_SIZES, VideoSize
from memory import Peaks, capped, card_of, ram_ballast, read_from_disk, read_into_cache, vram_in_use
from prompts import LONG_JOB, STOCK, STOCK_AT_BEST, job, round_trip
from runs import Run, report
from small import cancel_delay, lines
from timeline import plot, spans_of
from trained_lists import write_lists

from harness import random_wan
from harness.bare import without_libraries
from harness.client import PromptError, Result
from harness.server import Server
from harness.tiny_files import run_with_comfyui

SIDES = ("balanced", "fastest", "exact", STOCK, STOCK_AT_BEST)
MAIN_SIDES = ("balanced", STOCK)
PARTS = ("480p", "720p", "long", "lora", "lean", "cancel", "backends", "vae")
# Each has a server of its own.
OTHER_SERVERS = ("restart", "pcs", "no-triton", "fast")
# GiB
LEAN_CAP, VAE_CAPS = 6, (4, 3)
# Each PC has its VRAM and its free RAM in GiB.
PCS = ((16, 28.5), (12, 13))
RUNS_480P = 2
TRAINED_DENSITY = 0.5
"""The share of the tiles with which `fastest` skips as much as it does on the small trained Wans."""
TRAINED_CALLS = 21
"""Of the long job's 40, `fastest` computes so many on the small text-to-video Wan, rounded up."""


def seconds_of(results: list[Result], node: str) -> float:
    rows = (row for result in results for row in result.entry["wansprint"]["times"])
    return statistics.median(row["seconds"] for row in rows if row["node"] == node)


@dataclass
class Bench:
    work: Path
    tiny: bool
    idle: int = field(default_factory=vram_in_use)

    @property
    def sizes(self) -> dict[str, VideoSize]:
        return TINY_SIZES if self.tiny else SIZES

    @contextmanager
    def serve(self, *more_flags: str, **environment: str) -> Iterator[Server]:
        flags = ["--disable-xformers", *(["--cpu"] if self.tiny else []), *more_flags]
        environment["WANSPRINT_CACHE"] = str(self.work / "cache")
        environment["TRITON_CACHE_DIR"] = str(self.work / "triton")
        with Server(Path(tempfile.mkdtemp(dir=self.work)), self.work / "models", flags, environment) as server:
            yield server

    def vae(self, server: Server, side: str, name: str) -> None:
        """A time is the whole node's, from RAM to RAM."""

        def measure(what: str, size: str, runs: int, kind: str = "WanImageToVideo") -> dict[str, Any]:
            results = [server.run(round_trip(side, self.sizes[size], kind)) for _ in range(runs)]
            ran = results[-1].entry["wansprint"]["nodes"].get("fast", {}).get("vae", ())
            figures: dict[str, object] = {f"{node}_s": seconds_of(results, node) for node in ("encode", "decode")}
            return {"what": f"{name}, VAE, {what}", **figures, "strips": [each["strips"] for each in ran]}

        report(**measure("first use", "480p", 1))
        report(**measure("480p", "480p", 3))
        report(**measure("480p, first and last frame", "480p", 1, "WanFirstLastFrameToVideo"))
        for cap in {"balanced": (None, *VAE_CAPS), STOCK: (None,)}.get(name, ()):
            with capped(server, cap, self.idle) as peaks:
                measure("warm-up", "720p", 1)
                figures = measure(f"720p, {cap or 'all'} GiB", "720p", 1 if side == STOCK else 2)
            report(**figures, vram_gib=peaks.vram)
        if side != STOCK:
            delays = [cancel_delay(server, round_trip(side, self.sizes["720p"]), after) for after in (0.3, 0.9, 1.3)]
            report(f"{name}, VAE, cancel at 720p", seconds=delays)

    def jobs(
        self, server: Server, side: str, what: str, size: str, runs: int = 1, warm_up: int = 0, **settings: Any
    ) -> None:
        """Reports the medians of the runs after the warm-up. The VRAM is what torch has allocated after each run."""
        results, vram, read = [], [], []
        for _ in range(runs):
            before = read_from_disk()
            results.append(server.run(job(side, self.sizes[size], **settings)))
            read.append(round((read_from_disk() - before) / 2**30, 2))
            [card] = server.request("/system_stats")["devices"][:1]
            vram.append(round((card["torch_vram_total"] - card["torch_vram_free"]) / 2**20, 1))
        seconds = [result.seconds for result in results]
        steps = [step for result in results[warm_up:] for step in result.output("report")["steps"]]
        report(
            f"{side}, {what}",
            job_s=statistics.median(seconds[warm_up:]),
            step_s=statistics.median(steps),
            read_gib=statistics.median(read[warm_up:]),
            seconds=seconds,
            read=read,
            vram_mib=vram,
            warnings=[each["code"] for each in results[-1].entry["wansprint"]["warnings"]],
            ran=lines(results[-1], "auto chose", "loaded", "disk", "calls computed"),
            spans=spans_of(results[-1]),
        )

    def side(self, server: Server, side: str, parts: list[str]) -> None:
        """A server's first job is the first ever if the work folder has no caches yet."""
        is_main = side in MAIN_SIDES
        if {*parts} - {"vae", "long"}:
            self.jobs(server, side, "480p, first job", "480p")
        for size in (size for size in SIZES if size in parts):
            self.jobs(server, side, size, size, runs=RUNS_480P if size == "480p" else 1)
        if "long" in parts and side in (*MAIN_SIDES, "fastest"):
            self.jobs(server, side, "480p, warm-up without LoRAs", "480p", **LONG_JOB | {"steps": 2})
            self.jobs(server, side, "480p, 20 steps", "480p", **LONG_JOB, calls=TRAINED_CALLS)
        if "lora" in parts and is_main:
            self.jobs(server, side, "480p, after a LoRA change", "480p", strength=0.9)
        if "backends" in parts and side == "balanced":
            self.jobs(server, side, "480p, INT8 on AOTInductor", "480p", runs=5, warm_up=1, int8_on="aoti")
            self.jobs(server, side, "480p, INT8 on torch.compile", "480p", runs=3, warm_up=1, int8_on="jit")
        if "lean" in parts and side == "balanced":
            with capped(server, LEAN_CAP, self.idle):
                self.jobs(server, side, f"480p, {LEAN_CAP} GiB", "480p", runs=2, warm_up=1)
                if "cancel" in parts:
                    delays = [cancel_delay(server, job(side, self.sizes["480p"]), after) for after in (1.1, 2.2, 3.3)]
                    report(f"{side}, cancel at 480p in {LEAN_CAP} GiB", seconds=delays)
        if "vae" in parts and is_main:
            self.vae(server, side, side)

    def pcs(self, sides: list[str]) -> None:
        """This process holds the rest of the card and of the RAM. Each side starts a server in what is left."""
        ballast = []
        for vram, ram in PCS:
            ballast += [] if self.tiny else [ram_ballast(ram)]
            for side in filter(MAIN_SIDES.__contains__, sides):
                what = f"480p, {vram} GiB and {ram} GiB of RAM"
                with card_of(vram, self.idle) as held, self.serve() as server:
                    with Peaks(server.process, self.idle + held) as peaks:
                        self.jobs(server, side, what, "480p", runs=2, warm_up=1)
                    report(f"{side}, {what}", vram_gib=peaks.vram, private_ram_gib=peaks.private_ram)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES))
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, *OTHER_SERVERS], default=[*PARTS, *OTHER_SERVERS])
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try the benchmark itself")
    parser.add_argument("--work", type=Path, help="keep the model files and logs in this folder, and reuse the files")
    parser.add_argument("--density", type=float, default=TRAINED_DENSITY, help="of the lists that `fastest` runs on")
    parser.add_argument("--plot", nargs=2, type=Path, metavar=("RUN", "PNG"))
    args = parser.parse_args()
    if args.plot:
        plot(Run.load(args.plot[0]), args.plot[1])
        return
    parts = [part for part in args.parts if part in PARTS]
    with tempfile.TemporaryDirectory() as folder:
        models = (work := args.work.resolve() if args.work else Path(folder)) / "models"
        if {*args.parts} - {"vae", "no-triton"}:
            write_files(models, *((random_wan.TINY, "cpu") if args.tiny else (random_wan.FULL, "cuda")))
            write_encoder(models, full_size=not args.tiny, in_fp8=True)
        if not (models / "vae").exists():
            run_with_comfyui("full_vae.py", models, "4" if args.tiny else "96")
        if "fastest" in args.sides and {*parts} - {"vae"} and not (models / "sparse_lists.pt").exists():
            write_lists(models, [] if args.tiny else SIZES.values(), args.density)
        torch.cuda.empty_cache()
        bench = Bench(work, args.tiny)
        report("machine", cores=len(psutil.Process().cpu_affinity()), ram_gib=psutil.virtual_memory().total / 2**30)
        # Stock has a server of its own, so that neither's memory counts against the other.
        for _, sides in itertools.groupby(args.sides if parts else [], lambda side: STOCK in side):
            with bench.serve() as server:
                for side in sides:
                    try:
                        bench.side(server, side, parts)
                    except PromptError as error:
                        report(side, error=str(error)[:300])
        if "restart" in args.parts:
            read_into_cache(models.rglob("*.safetensors"))
            with bench.serve() as server:
                bench.jobs(server, "balanced", "480p, first job after a restart", "480p")
        if "pcs" in args.parts:
            bench.pcs(args.sides)
        if "fast" in args.parts:
            write_fp16_loras(models)
            with bench.serve("--fast") as server:
                bench.jobs(
                    server, "balanced", "480p, fp16 LoRAs under --fast", "480p", runs=2, warm_up=1, loras="_fp16"
                )
        if "no-triton" in args.parts:
            with bench.serve(**without_libraries(Path(folder), ("triton",))) as server:
                bench.vae(server, "balanced", "without Triton")


if __name__ == "__main__":
    main()
