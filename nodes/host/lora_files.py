"""The files in ComfyUI's LoRA folders."""

from pathlib import Path

import folder_paths

from ...wansprint.errors import WanSprintError
from ...wansprint.lora.config import config_beside
from ...wansprint.lora.file import LoraFile, read_lora
from ...wansprint.tensor_file import stamp_of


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
