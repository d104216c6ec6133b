"""Runs `wansprint generate` on the tests' single files, and reads what it makes."""

import csv
import os
import sys

import av
import numpy as np
from PIL import Image

from harness.environment import ROOT

UNCOMPILED = ["--quality", "exact", "--compile", "none"]


def single_files(models, task="t2v", high=None, low=None):
    """Gives the flags for the tiny random files. `task` is `t2v`, `i2v` or `ti2v`, which is the 5B model."""
    experts = [high or "tiny_ti2v"] if task == "ti2v" else [high or f"tiny_{task}_high", low or f"tiny_{task}_low"]
    first, *second = (name if "." in name else f"{name}.safetensors" for name in experts)
    vae = "tiny_vae_22" if task == "ti2v" else "tiny_vae"
    flags = ["--umt5", models / "text_encoders/tiny_umt5.safetensors", "--vae", models / f"vae/{vae}.safetensors"]
    folder = models / "diffusion_models"
    return [folder / first, *(["--model-low", folder / second[0]] if second else []), *flags]


def write_image(path, seed, size=(100, 70)):
    pixels = np.random.default_rng(seed).integers(256, size=(7, 10, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def python(*arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"args": [sys.executable, *map(str, arguments)], "env": {**os.environ, "PYTHONPATH": path}, "text": True}


def frames_of(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(float)


def distance(first, second):
    """Returns the mean difference of two videos, in levels of 255."""
    assert first.shape == second.shape
    return np.abs(first - second).mean()


def clips_in(folder):
    """Returns the pixels of each mp4, by its name without the ending."""
    return {path.stem: frames_of(path).tobytes() for path in sorted(folder.glob("*.mp4"))}


def results_in(folder, delimiter=","):
    [path] = folder.glob("*_wansprint_results.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))
