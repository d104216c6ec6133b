"""The Wan folders in ComfyUI's models/diffusers, as stock MODELs."""

import json
from pathlib import Path

import comfy.sd
import comfy.utils
import folder_paths
from comfy.model_patcher import ModelPatcher

from ...wansprint.errors import WanSprintError
from ...wansprint.load.folder import Transformer, describe, find_folders, read_folder
from ...wansprint.model.names import to_diffusers
from ...wansprint.tensor_file import stamp_of
from . import status


def folders() -> dict[str, Path]:
    roots = reversed(folder_paths.get_folder_paths("diffusers"))  # the first root wins
    return dict(sorted({name: path for root in roots for name, path in find_folders(Path(root))}.items()))


def stamp(name: object) -> object:
    """Changes when a file of the folder's transformers does."""
    path = folders().get(name) if isinstance(name, str) else None
    files = [*path.iterdir(), *path.glob("transformer*/*")] if path else []
    return [(str(file), stamp_of(file)) for file in sorted(files) if file.is_file()]


def load(name: str) -> tuple[ModelPatcher, ModelPatcher]:
    path = folders().get(name)
    if path is None:
        raise WanSprintError(f"{name} is no Wan folder in models/diffusers. Put it there and refresh the page.")
    transformers = read_folder(path, name)
    models = [_load(transformer) for transformer in transformers]
    status.say(status.current_node(), describe(path, transformers))
    return models[0], models[-1]


def _load(transformer: Transformer, disable_dynamic: bool = False) -> ModelPatcher:
    tensors = transformer.native_tensors(lambda shard: comfy.utils.load_torch_file(str(shard)))
    found = set(tensors)  # loading empties the dictionary
    metadata = {"config": json.dumps({"transformer": transformer.settings})}
    try:
        model = comfy.sd.load_diffusion_model_state_dict(tensors, metadata=metadata, disable_dynamic=disable_dynamic)
    except (KeyError, RuntimeError) as error:
        cause = (
            f"it has no {to_diffusers(error.args[0])}" if isinstance(error, KeyError) else " ".join(str(error).split())
        )
        raise WanSprintError(f"{transformer.name} cannot be loaded: {cause[:300]}. Download it again.") from None
    if model is None:
        raise WanSprintError(f"{transformer.name} holds no Wan model that this ComfyUI knows.")
    # ComfyUI only logs these, and then samples with uninitialised layers.
    wanted = set(model.model.diffusion_model.state_dict())
    for fault, names in (("lacks", wanted - found), ("has no place in ComfyUI for", found - wanted)):
        if names:
            raise WanSprintError(
                f"{transformer.name} {fault} {len(names)} tensors, such as {to_diffusers(min(names))}."
            )
    model.cached_patcher_init = (_load, (transformer,))
    return model
