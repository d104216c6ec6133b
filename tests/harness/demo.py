"""The demo: the first example on the small trained Wan, compared with stock ComfyUI."""

import json
from dataclasses import fields
from pathlib import Path

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont

from wansprint.util.new_file import numbered
from wansprint.util.quality import DIFFERENCE_GAIN, Scores
from wansprint.util.video import write_video

from .environment import DEV
from .examples import FIRST, VIDEOS, load_example, run_and_report
from .server import Server
from .small_wan.files import write_files
from .small_wan.job import on_small_wan, write_start_image
from .small_wan.scenes import CPU_CLIP, GPU_CLIP, Scene

TITLES = ("Stock ComfyUI", "WanSprint", f"Their difference, times {DIFFERENCE_GAIN}")


def demo(server: Server, scene: Scene, folder: Path) -> Path:
    """Writes the side-by-side video, and beside it the figures as JSON."""
    write_start_image(scene, server.base / "input")
    written = server.request("/wansprint/compare_with_stock", {"prompt": on_small_wan(load_example(FIRST), scene)})
    prompt, [compare] = written["prompt"], written["videos"]
    prompt["frames"] = {"class_type": "PreviewImage", "inputs": {"images": [compare, 0]}}
    result = run_and_report(server, prompt)
    [figures], speed = result.output(compare)["comparison"], result.entry["wansprint"]["against_stock"]
    print(f"\n{speed['text']} A model this small says nothing about the speed of a real one.")

    caption = " ".join(result.text(compare).splitlines())
    frames = [_captioned(server.file(saved), caption) for saved in result.output("frames")["images"]]
    folder.mkdir(parents=True, exist_ok=True)
    path = write_video(numpy.stack(frames) / 255, round(figures["fps"]), folder, numbered("demo", 1, ".mp4"))
    scores = {field.name: figures[field.name] for field in fields(Scores)} | {"against_stock": speed}
    path.with_suffix(".json").write_text(json.dumps(scores, indent=2), encoding="utf-8")
    return path


def _captioned(path: Path, caption: str) -> numpy.ndarray:
    with Image.open(path) as frame:
        size = 2 * (frame.width // 110)
        sheet = Image.new("RGB", (frame.width, frame.height + 4 * size))
        sheet.paste(frame, (0, 2 * size))
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(size)
    for place, title in enumerate(TITLES):
        draw.text(((place + 0.5) * sheet.width / 3, size), title, font=font, anchor="mm")
    draw.text((sheet.width / 2, sheet.height - size), caption, font=font, anchor="mm")
    return numpy.asarray(sheet)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    print(f"This demo uses a small Wan that knows only drawn scenes, on the {'GPU' if on_gpu else 'CPU'}.")
    write_files(models := DEV / "demo" / "models")
    with Server(DEV / "demo" / "server", models, [] if on_gpu else ["--cpu"], {}) as server:
        video = demo(server, Scene(0, GPU_CLIP if on_gpu else CPU_CLIP), VIDEOS)
    print(f"\nThe video, with its figures beside it:\n{video}")
