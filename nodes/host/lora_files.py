"""The files in ComfyUI's LoRA folders."""

import re
from pathlib import Path

import folder_paths

from ...wansprint.errors import WanSprintError
from ...wansprint.lora.config import Config, config_beside
from ...wansprint.lora.file import LoraFile, read_lora
from ...wansprint.tensor_file import stamp_of

# The keys that stock's loader is known to apply as we do: Wan's own layer names, in the two usual spellings.
WAN_LAYER = (
    r"blocks\.\d+\.((self|cross)_attn\.(norm_)?[qkvo](_img)?|ffn\.[02]|norm3)"
    r"|(text_embedding|time_embedding|time_projection|img_emb\.proj)\.\d|patch_embedding|head\.head"
)
KOHYA_LAYER = WAN_LAYER.replace("\\.", "_")
STOCK_KEY = re.compile(
    rf"(diffusion_model\.({WAN_LAYER})|lora_unet_({KOHYA_LAYER}))\.(lora_(up|down|A|B)\.weight|alpha|diff|diff_b)"
)


def names() -> list[str]:
    return folder_paths.get_filename_list("loras")


def read(name: str) -> LoraFile:
    path = folder_paths.get_full_path("loras", name)
    if path is None:
        raise WanSprintError(f"{name} is not in models/loras. Put it there and refresh the page.")
    return read_lora(Path(path), name)


def stamp(name: object) -> object:
    """Changes when the file does. `name` is None while it comes from another node."""
    path = folder_paths.get_full_path("loras", name) if isinstance(name, str) else None
    return path and [stamp_of(file) for file in (Path(path), config_beside(Path(path))) if file]


def is_read_whole_by_stock(name: object) -> bool:
    """False in any doubt. Stock drops `diff_m`, PEFT's settings, and a layer's pair if the layer has a `diff` too."""
    if not isinstance(name, str):
        return False
    lora = read(name)
    with_pair = {key.partition(".lora_")[0] for key in lora.tensors if ".lora_" in key}
    with_diff = {key.removesuffix(".diff") for key in lora.tensors if key.endswith(".diff")}
    return lora.config == Config() and all(map(STOCK_KEY.fullmatch, lora.tensors)) and not with_diff & with_pair
