"""A sheet of clips by `wansprint generate --jobs`, beside the canvas's job, at full size on random weights."""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path

import av
import numpy
import torch
from files import write_encoder, write_files
from job import STRENGTHS
from memory import card_of, ram_ballast
from PIL import Image
from runs import report
from video import PCS, Bench

from harness import random_wan
from harness.tiny_files import run_with_comfyui
from wansprint.native.renderer import CLIPS_PER_TURN

CLIPS = 2 * CLIPS_PER_TURN
PARTS = ("whole", "canvas", "small", "pc", "workers")


def write_sheet(work: Path, name: str, clips: int) -> Path:
    """Each row has a prompt, a seed and a picture of 2 megapixels of its own."""
    rows = ["name,prompt,image,seed"]
    for index in range(clips):
        pixels = numpy.random.default_rng(index).integers(256, size=(27, 48, 3), dtype=numpy.uint8)
        Image.fromarray(pixels).resize((1920, 1080), Image.Resampling.BICUBIC).save(work / f"{index}.png")
        rows.append(f"clip {index:02},a slow camera moves{' through light' * (index + 1)},{index}.png,{index}")
    (work / f"{name}.csv").write_text("\n".join(rows), encoding="utf-8")
    return work / f"{name}.csv"


@contextmanager
def utilization() -> Iterator[list[tuple[float, int]]]:
    """Collects the driver's own figure, with its time: the percentage of the last moment in which a kernel ran."""
    samples = []
    ended = threading.Event()

    def watch() -> None:
        while torch.cuda.is_available() and not ended.wait(0.05):
            samples.append((time.time(), torch.cuda.utilization()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()


def render(bench: Bench, name: str, clips: int, *more: str) -> None:
    """Runs the command in the work folder. A clip's time is that of the sheet's second half, from file to file."""
    work = bench.work
    width, height, frames = bench.sizes["480p"]
    folder = Path(tempfile.mkdtemp(dir=work))
    command = [sys.executable, "-m", "wansprint", "generate", "high.safetensors", "--model-low", "low.safetensors"]
    command += ["--umt5", "umt5_fp8.safetensors", "--vae", "wan.safetensors", "--comfyui", str(work)]
    command += ["--lora", f"high.safetensors:{STRENGTHS[0]},0.0", "--lora", f"low.safetensors:0.0,{STRENGTHS[1]}"]
    command += ["--size", f"{width}x{height}", "--frames", str(frames), "--steps", "4", "--cfg", "1", "--json"]
    command += ["--jobs", str(write_sheet(work, name, clips)), "-o", str(folder), *more]
    command += ["--device", "cpu"] if bench.tiny else []
    caches = {"WANSPRINT_CACHE": str(work / "cache"), "TRITON_CACHE_DIR": str(work / "triton")}
    started = time.time()
    with utilization() as samples:
        result = json.loads(subprocess.check_output(command, cwd=work, env={**environ, **caches}))
    videos = sorted(folder.glob("*.mp4"))
    ends = sorted(path.stat().st_mtime for path in videos)
    half = clips // 2

    def busy_until(end: float) -> float | None:
        percents = [percent for at, percent in samples if ends[0] <= at <= end]
        return statistics.mean(percents) / 100 if percents else None

    report(
        name,
        clip_s=(ends[-1] - ends[half - 1]) / half,
        first_s=ends[0] - started,
        busy=busy_until(ends[-1]),
        busy_until_last_but_one=busy_until(ends[-2]),
        ends=[round(end - started, 2) for end in ends],
        seconds=[row["seconds"] for row in result["rows"]],
        warnings=sorted({warning for row in result["rows"] for warning in row["warnings"]}),
        digests=[digest_of(path) for path in videos],
    )


def digest_of(path: Path) -> str:
    """Hashes a video's packets, which leaves out its record."""
    with av.open(str(path)) as container:
        return hashlib.sha256(b"".join(map(bytes, container.demux(video=0)))).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tiny", action="store_true", help="a tiny model on the CPU, to try the benchmark itself")
    parser.add_argument("--work", type=Path, help="keep the model files and logs in this folder, and reuse the files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = args.work.resolve() if args.work else Path(folder)
        models = work / "models"
        write_files(models, *((random_wan.TINY, "cpu") if args.tiny else (random_wan.FULL, "cuda")))
        write_encoder(models, full_size=not args.tiny, in_fp8=True)
        if not (models / "vae").exists():
            run_with_comfyui("full_vae.py", models, "4" if args.tiny else "96")
        torch.cuda.empty_cache()
        bench = Bench(work, args.tiny)
        if "whole" in args.parts:
            render(bench, "whole", CLIPS)
        vram, ram = PCS[0]
        if "small" in args.parts:
            with card_of(vram, bench.idle):
                render(bench, "small", CLIPS)
        if "canvas" in args.parts:
            with bench.serve() as server:
                bench.jobs(server, "balanced", "canvas", "480p", runs=4, warm_up=1)
        if "pc" in args.parts and not args.tiny:
            ballast = ram_ballast(ram)
            with card_of(vram, bench.idle):
                render(bench, "pc", CLIPS)
            del ballast
        if "workers" in args.parts:
            render(bench, "workers", 4, "--workers", "2")


if __name__ == "__main__":
    main()
