"""Puts the small Wan into a ComfyUI's models folder, with all that is derived from it."""

import json
import shutil
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import load_file, save_file

from ..random_wan import fp8_scaled
from ..tokenizer import train_tokenizer
from .scenes import PROMPTS, STYLES
from .text import WIDTH, word_vector
from .twins import TWINS

WEIGHTS = Path(__file__).with_name("weights")
VAE, TEXT_ENCODER = "small_wan_vae.safetensors", "small_wan_umt5.safetensors"
TEXT_TO_VIDEO = "text"
"""The variant that `scripts/train --design text` makes. Its weights are not kept."""


def model_name(variant: str, file: str = "fp16") -> str:
    return f"small_wan_{variant}_{file}.safetensors"


def lora_name(variant: str) -> str:
    return f"small_wan_{variant}_evening.safetensors"


def write_files(models: Path, source: Path = WEIGHTS) -> None:
    """`source` is a folder as `scripts/train` writes it."""
    for folder in ("diffusion_models", "loras", "vae", "text_encoders"):
        (models / folder).mkdir(parents=True, exist_ok=True)
    plain = load_file(source / "transformer.safetensors"), load_file(source / "lora.safetensors")
    for variant, derive in TWINS.items():
        weights, lora = derive(*plain)
        save_file(weights, models / "diffusion_models" / model_name(variant))
        save_file(fp8_scaled(weights), models / "diffusion_models" / model_name(variant, "fp8_scaled"))
        save_file(lora, models / "loras" / lora_name(variant))
    shutil.copyfile(source / "vae.safetensors", models / "vae" / VAE)
    _write_text_encoder(models / "text_encoders" / TEXT_ENCODER)


def write_text_to_video(models: Path, source: Path) -> None:
    weights = load_file(source / "transformer.safetensors")
    save_file(weights, models / "diffusion_models" / model_name(TEXT_TO_VIDEO))
    save_file(fp8_scaled(weights), models / "diffusion_models" / model_name(TEXT_TO_VIDEO, "fp8_scaled"))


def _write_text_encoder(path: Path) -> None:
    tokenizer = train_tokenizer((*PROMPTS, *STYLES), "word", 64)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=bytes(tokenizer.tolist()))
    words = [pieces.id_to_piece(index).removeprefix("▁") for index in range(len(pieces))]
    tensors = {
        "shared.weight": torch.stack([word_vector(word) for word in words]),
        "encoder.final_layer_norm.weight": torch.ones(WIDTH),
        "spiece_model": tokenizer,
        # The loader knows the family by this key's first size.
        "encoder.block.23.layer.1.DenseReluDense.wi_1.weight": torch.zeros(10240, 1),
    }
    save_file(tensors, path, {"config": json.dumps({"num_layers": 0, "vocab_size": len(words)})})
