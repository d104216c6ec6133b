"""Finds the files that `generate` is given: by their paths, or by their names in a ComfyUI."""

import os
from pathlib import Path

from ..util.errors import WanSprintError, first_line
from ..util.libraries import required

DIFFUSION_MODELS = ("diffusion_models", "unet", "diffusers")
# These are the folders under `models` that ComfyUI searches for each flag's file. Images are in `input`.
MODEL_FOLDERS = {
    "model": DIFFUSION_MODELS,
    "model-low": DIFFUSION_MODELS,
    "umt5": ("text_encoders", "clip"),
    "vae": ("vae",),
    "lora": ("loras",),
}
EXTRA_PATHS = "extra_model_paths.yaml"


class Finder:
    def __init__(self, comfyui: Path | None) -> None:
        self._comfyui = comfyui and comfyui.expanduser()
        if self._comfyui and not (self._comfyui / "models").is_dir():
            raise WanSprintError(f"--comfyui is {comfyui}, which has no folder models.")
        self._extra = _extra_paths(self._comfyui / EXTRA_PATHS) if self._comfyui else []

    def find(self, flag: str, text: str | Path, base: Path) -> str:
        """Returns the absolute path of a file, whose own path may start from `base`. A Hub id stays as it is."""
        text = str(text)
        path = Path(os.path.expanduser(text))  # noqa: PTH111, since pathlib's raises for a name such as ~draft.png
        candidates = [folder / path for folder in (base, *self._folders(flag))]
        found = next(filter(os.path.exists, candidates), None)
        if found:
            return str(found.absolute())
        if text.startswith("hf://") or (flag == "model" and path.suffix not in (".safetensors", ".gguf")):
            return text
        where = f", nor in {self._comfyui}" if self._comfyui else ""
        what = "LoRA" if flag == "lora" else "file"
        raise WanSprintError(f"The {what} {text} is not there{where}.")

    def _folders(self, flag: str) -> list[Path]:
        if self._comfyui is None:
            return []
        if flag not in MODEL_FOLDERS:
            return [self._comfyui / "input"]
        own = [self._comfyui / "models" / kind for kind in MODEL_FOLDERS[flag]]
        first = [folder for kind, folder, is_default in self._extra if kind in MODEL_FOLDERS[flag] and is_default]
        return [*first, *own, *(folder for kind, folder, _ in self._extra if kind in MODEL_FOLDERS[flag])]


def _extra_paths(path: Path) -> list[tuple[str, Path, bool]]:
    """Lists the further folders of a ComfyUI, each with its kind and with whether it is searched first."""
    if not path.is_file():
        return []
    yaml = required("yaml", "pyyaml")
    found = []
    try:
        for section in filter(None, (yaml.safe_load(path.read_bytes()) or {}).values()):
            base = path.parent / Path(os.path.expandvars(section.get("base_path", ""))).expanduser()
            for kind, lines in section.items():
                folders = filter(None, lines.split("\n") if isinstance(lines, str) else ())
                found += [(kind, base / folder, bool(section.get("is_default"))) for folder in folders]
    except (OSError, AttributeError, TypeError, yaml.YAMLError) as error:
        raise WanSprintError(f"{path} cannot be read: {first_line(error)}") from None
    return found
