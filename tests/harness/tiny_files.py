"""Tiny random stand-ins for every file that the examples load."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file

from . import random_wan

SIZES = {"width": 96, "height": 64, "length": 9, "token_counts": "96x64x1, 96x64x9", "runs": 3, "warmup": 1}
FILE_INPUTS = ("unet_name", "lora_name", "lora_high", "lora_low", "vae_name", "clip_name")
# A word in the real file's name, and the stand-in. The first match counts.
STAND_INS = {
    "cfg_step_distill": "tiny_lightx2v",
    "4steps_lora": "tiny_4steps",
    "i2v_high": "tiny_i2v_high",
    "i2v_low": "tiny_i2v_low",
    "t2v_high": "tiny_t2v_high",
    "t2v_low": "tiny_t2v_low",
    "ti2v_5B": "tiny_ti2v",
    "wan2.2_vae": "tiny_vae_22",
    "vae": "tiny_vae",
    "umt5": "tiny_umt5",
}
# A comparison's prompt is shrunk twice, so the stand-ins stand for themselves too.
STAND_INS = {f"{tiny}.": tiny for tiny in STAND_INS.values()} | STAND_INS


def shrink(prompt: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Returns the prompt with tiny files and sizes. Only the text encoder and Wan 2.2's VAE need other loaders."""
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        inputs = node["inputs"]
        inputs.update({name: size for name, size in SIZES.items() if name in inputs})
        for name in inputs.keys() & FILE_INPUTS:
            inputs[name] = next(f"{tiny}.safetensors" for word, tiny in STAND_INS.items() if word in inputs[name])
        if node["class_type"] == "CLIPLoader":
            node["class_type"] = "HarnessTinyTextEncoder"
        if inputs.get("vae_name") == "tiny_vae_22.safetensors":
            node["class_type"] = "HarnessTinyVae"
    return prompt


def write_tiny_files(models: Path) -> None:
    write_tiny_wans(models)
    run_with_comfyui("tiny_encoders.py", models)


def write_tiny_wans(models: Path) -> None:
    """Writes the diffusion models and the LoRAs, which need no ComfyUI."""
    size = random_wan.TINY
    files = {
        "loras/tiny_lightx2v": random_wan.lightx2v(size, 0, rank=16, change=0.02),
        "loras/tiny_4steps": random_wan.lightning(size, 1, change=0.02),
        "diffusion_models/tiny_ti2v": random_wan.model(replace(size, channels=48, latents=48), 2, torch.float16),
    }
    for task, channels in (("i2v", 36), ("t2v", 16)):
        for seed, expert in enumerate(("high", "low")):
            model = random_wan.model(replace(size, channels=channels), seed, torch.float16)
            files[f"diffusion_models/tiny_{task}_{expert}"] = random_wan.fp8_scaled(model)
    for folder in ("loras", "diffusion_models", "vae", "text_encoders"):
        (models / folder).mkdir(parents=True, exist_ok=True)
    for name, tensors in files.items():
        save_file(tensors, models / f"{name}.safetensors")


def run_with_comfyui(script: str, models: Path, *arguments: str) -> None:
    """Runs one of the harness's scripts that import ComfyUI, in a process of its own."""
    command = [sys.executable, str(Path(__file__).with_name(script)), str(models.resolve()), *arguments]
    folders = [os.environ["COMFYUI_DIR"], str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)


def write_start_image(folder: Path) -> None:
    Image.radial_gradient("L").convert("RGB").save(folder / "example.png")
