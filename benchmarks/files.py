"""The benchmark's model files: two fp8_scaled experts and a rank-128 LoRA for each."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from harness import random_wan
from harness.random_wan import Size, Tensors

EXPERTS = ("high", "low")


def write_files(models: Path, size: Size, device: str) -> None:
    one_block, files = replace(size, blocks=1), {}
    for seed, expert in enumerate(EXPERTS):
        model = random_wan.model(one_block, seed, torch.float16, device=device)
        # Without dynamic VRAM, stock ComfyUI 0.30 cannot change the LoRA of an fp8_scaled model after /free.
        model = model if device == "cpu" else random_wan.fp8_scaled(model)
        files[models / "diffusion_models" / f"{expert}.safetensors"] = {name: t.cpu() for name, t in model.items()}
        # At 3.0 and 1.0 this moves the weights by 6% and 2%, so both kinds of rounding are timed.
        lora = random_wan.lightx2v(one_block, seed, rank=128, change=0.02, modulation=False)
        files[models / "loras" / f"{expert}.safetensors"] = lora
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: _write_repeated(path, files[path], size.blocks), files))


def _write_repeated(path: Path, tensors: Tensors, blocks: int) -> None:
    """The one block, many times over."""
    path.parent.mkdir(parents=True, exist_ok=True)
    copies = {
        name.replace("blocks.0.", f"blocks.{i}."): tensor.clone()
        for name, tensor in tensors.items()
        for i in range(blocks if "blocks.0." in name else 1)
    }
    save_file(copies, path)
