"""Loads a pipeline for `wansprint generate`, and decides how much of it waits in RAM."""

from typing import Any

import diffusers
import torch
import transformers

from ..engine.renderer import CardShare
from ..util.devices import free_memory
from ..util.errors import WanSprintError, first_line

PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
# This much is to stay free beside the weights, mostly for the VAE.
WORK_VRAM = 12 << 30


def load_pipeline(model: str, with_image: bool, dtype: torch.dtype) -> Any:
    """Loads only safetensors, and none of the repository's code. Wan's VAE and image encoder want fp32."""
    dtypes = {"vae": torch.float32, "image_encoder": torch.float32, "default": dtype}
    try:
        return getattr(diffusers, PIPELINES[with_image]).from_pretrained(model, dtype=dtypes, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise WanSprintError(f"{model} cannot be loaded: {first_line(error)}") from error


def hide_progress_bars() -> None:
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()


def fitting_offload(pipe: Any, place: CardShare, quantized: set[str]) -> str:
    """Returns the least offload that fits. `quantized` names the components that will have 8-bit weights."""
    models = {name: model for name, model in pipe.components.items() if isinstance(model, torch.nn.Module)}
    sizes = [
        sum(weight.numel() * (1 if name in quantized else weight.itemsize) for weight in model.parameters())
        for name, model in models.items()
    ]
    room = place.share * free_memory(place.device) - WORK_VRAM
    return "none" if sum(sizes) <= room else "model" if max(sizes) <= room else "sequential"


def enable_offload(pipe: Any, device: torch.device, offload: str) -> None:
    if offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif offload == "sequential":
        pipe.enable_sequential_cpu_offload(device=device)
