"""The benchmarks' model files. Each is one random block, many times over. A file that is there already is kept."""

import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from harness import random_wan
from harness.formats import write_gguf
from harness.random_wan import Size, Tensors
from harness.tiny_files import write_tiny_files

EXPERTS = ("high", "low")


def write_files(models: Path, size: Size, device: str) -> None:
    """Two fp8_scaled experts, and a rank-128 LoRA for each."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: write_expert(models, EXPERTS[seed], size, seed, device), range(len(EXPERTS))))


def write_expert(models: Path, name: str, size: Size, seed: int, device: str) -> None:
    write_lora(models / "loras" / f"{name}.safetensors", size, seed, rank=128)
    if _is_missing(path := models / "diffusion_models" / f"{name}.safetensors"):
        model = random_wan.model(replace(size, blocks=1), seed, torch.float16, device=device)
        # Without dynamic VRAM, stock ComfyUI 0.30 cannot change the LoRA of an fp8_scaled model after /free.
        model = model if device == "cpu" else random_wan.fp8_scaled(model)
        _save(_repeated({name: tensor.cpu() for name, tensor in model.items()}, size.blocks), path)


def write_animate2(models: Path, size: Size, device: str) -> Path:
    write_lora(models / "loras" / "high.safetensors", size, 0, rank=128)
    if _is_missing(path := models / "diffusion_models" / "animate2.safetensors"):
        model = random_wan.fp8_scaled(random_wan.model(replace(size, blocks=1), 0, torch.float16, True, device))
        config = json.dumps({"transformer": {"model_type": "animate2"}})
        _save(_repeated({name: tensor.cpu() for name, tensor in model.items()}, size.blocks), path, config)
    return path


def write_lora(path: Path, size: Size, seed: int, rank: int) -> None:
    if _is_missing(path):
        # At 3.0 and 1.0 this moves the weights by 6% and 2%, so both kinds of rounding are timed.
        lora = random_wan.lightx2v(replace(size, blocks=1), seed, rank, change=0.02, modulation=False)
        _save(_repeated(lora, size.blocks), path)


def write_fp16_loras(models: Path) -> None:
    """Writes both experts' LoRAs again in fp16, as many trainers save them."""
    for name in EXPERTS:
        if _is_missing(path := models / "loras" / f"{name}_fp16.safetensors"):
            _save({key: t.half() for key, t in load_file(models / "loras" / f"{name}.safetensors").items()}, path)


def write_as_gguf(models: Path, name: str, size: Size, kind: str) -> None:
    write_lora(models / "loras" / f"{name}.safetensors", size, 0, rank=128)
    if _is_missing(path := models / "diffusion_models" / f"{kind}.gguf"):
        model = random_wan.model(replace(size, blocks=1), 0, torch.float16)
        write_gguf(path, _repeated(model, size.blocks), kind, decode=False)


def write_encoder(models: Path, full_size: bool, in_fp8: bool = False) -> Path:
    """Writes UMT5-XXL in fp16 or as `fp8_scaled`: the tiny encoder's keys and tokenizer, at the real sizes."""
    path = models / "text_encoders" / f"umt5{'_fp8' if in_fp8 else ''}.safetensors"
    if not _is_missing(path):
        return path
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_files(Path(folder))
        tiny = {name: t.clone() for name, t in load_file(Path(folder, "text_encoders/tiny_umt5.safetensors")).items()}
    inner, heads, layers, words = (10240, 64, 24, 256_384) if full_size else (32, 2, 1, 320)
    tensors = dict(tiny)
    for name in tiny.keys() - {"spiece_model"}:
        shape = tuple(tiny[name].shape)
        if "relative_attention_bias" in name:
            shape = (shape[0], heads)
        elif len(shape) == 2 and ".block.0." in name:
            shape = tuple(n if n == 4096 else inner if "Dense" in name else 64 * heads for n in shape)
        elif name == "shared.weight":
            shape = (words, 4096)
        tensors[name] = (tiny[name] if len(shape) == 1 else torch.randn(shape[-1]).div(256).expand(shape)).half()
    config = {"d_ff": inner, "num_heads": heads, "num_layers": layers, "vocab_size": words}
    if in_fp8:
        layers_of_block = {name: t for name, t in tensors.items() if ".block.0." in name and "bias" not in name}
        tensors |= random_wan.fp8_scaled(layers_of_block)
    _save(tensors | _repeated({k: t for k, t in tensors.items() if ".block.0." in k}, layers), path, json.dumps(config))
    return path


def _is_missing(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    return not path.exists()


def _repeated(tensors: Tensors, blocks: int) -> Tensors:
    return {re.sub(r"(blocks?)\.0\.", rf"\1.{i}.", name): t for i in range(blocks) for name, t in tensors.items()}


def _save(tensors: Tensors, path: Path, config: str = "{}") -> None:
    save_file(
        {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()},
        path,
        {"config": config},
    )
