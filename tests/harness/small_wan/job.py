"""The first example, on the small Wan."""

import copy
from pathlib import Path
from typing import Any

from PIL import Image

from .files import TEXT_ENCODER, VAE, lora_name, model_name
from .scenes import Scene


def start_image(scene: Scene) -> str:
    return f"small_wan_{scene.style}_{scene.seed}_{scene.clip.width}x{scene.clip.height}x{scene.clip.length}.png"


def write_start_image(scene: Scene, folder: Path) -> None:
    Image.fromarray((255 * scene.frames()[0]).round().byte().numpy()).save(folder / start_image(scene))


def on_small_wan(prompt: dict[str, dict[str, Any]], scene: Scene) -> dict[str, dict[str, Any]]:
    """The same image-to-video prompt with other files, text and size. One transformer serves as both experts."""
    values = {"unet_name": model_name("plain"), "vae_name": VAE, "clip_name": TEXT_ENCODER, **scene.clip._asdict()}
    values |= dict.fromkeys(("lora_name", "lora_high", "lora_low"), lora_name("plain"))
    values |= {"text": scene.prompt, "image": start_image(scene)}
    prompt = copy.deepcopy(prompt)
    for node in prompt.values():
        inputs = node["inputs"]
        inputs |= {name: values[name] for name in values.keys() & inputs if not isinstance(inputs[name], list)}
        if node["class_type"] == "CLIPLoader":
            node["class_type"] = "HarnessTinyTextEncoder"
    return prompt
