"""Binds other nodes' patches to the meta model's layers, or refuses them with a message that says what to do."""

import gc
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ....wansprint.util.errors import WanSprintError
from .authors import author_sentence
from .stock_code import is_foreign, names_in, strings_in

WAN = "wan2.1"  # ComfyUI has this name for every Wan in a model's config.
MOVE_IT = "is tied to the original layers. Put that node after WanSprint's nodes."
NO_CFG_SPLIT = (
    "MultiGPU CFG Split cannot be used with WanSprint's nodes, whose model is made for one device. Take one of them "
    "out. At cfg 1 it has nothing to split, and `wansprint generate --workers` renders a clip on each card."
)
NO_TRAINING = (
    "A node asks for a copy of the model with weights of its own, as Train LoRA does, and WanSprint's model has none. "
    "Wire that node to the loader, before WanSprint's nodes."
)
SELECT_FIRST = "Put Select Model Device or Select CLIP Device before WanSprint's nodes, which choose kernels for it."

# A patch is searched this far for the source's layers. Real ones hold on to a few dozen objects.
MAX_OBJECTS = 10_000


def check_wrappable(model: ModelPatcher) -> None:
    """Raises if a stock MODEL cannot go into the first of our nodes."""
    for key in model.object_patches:
        if key == "diffusion_model" or key.endswith(".__class__"):
            raise WanSprintError(f"The patch on {key} {MOVE_IT}")
    config = getattr(model.model, "model_config", None)
    if config is None or config.unet_config.get("image_model") != WAN:
        raise WanSprintError(f"WanSprint needs a Wan model, and this is {type(model.model).__name__}.")
    if model.injections:
        raise WanSprintError(f"The patch '{next(iter(model.injections))}' {MOVE_IT}")
    check_loadable(model)
    _check_wrappers(model)


def check_loadable(model: ModelPatcher) -> None:
    """Raises for the patches that work neither before nor after our nodes."""
    if model.additional_models.get("multigpu"):
        raise WanSprintError(NO_CFG_SPLIT)
    if model.weight_wrapper_patches:
        key = next(iter(model.weight_wrapper_patches))
        raise WanSprintError(
            f"WanSprint cannot apply the weight wrapper on {key}, which a node such as Train LoRA has added. "
            "Wire that node to the loader, on a branch without WanSprint's nodes."
        )


def rebound_patches(stock: ModelPatcher, meta_model: torch.nn.Module) -> dict[str, Any]:
    """Returns the object patches for the meta model. A patch may hold a source layer only as a method's `self`."""
    patches = dict(stock.object_patches)
    keys = [key for key in patches if key.startswith("diffusion_model")]
    if not keys:
        return patches
    originals = dict(stock.model.named_modules())
    ours = dict(meta_model.named_modules())
    layers = _layer_ids(stock)
    for key in keys:
        patch = patches[key]
        owner = key.rpartition(".")[0]
        bound = isinstance(patch, MethodType) and owner in ours and patch.__self__ is originals.get(owner)
        has_weights = isinstance(patch, torch.nn.Module) and not _has_no_weights(patch)  # ComfyUI would load them.
        is_tied = not isinstance(patch, Tensor) and any(
            id(each) in layers for each in _held(patch.__func__ if bound else patch)
        )
        if owner not in ours or has_weights or is_tied:
            raise WanSprintError(f"The patch on {key} {MOVE_IT}")
        patches[key] = MethodType(patch.__func__, ours[owner]) if bound else patch
    return patches


def _check_wrappers(stock: ModelPatcher) -> None:
    """Refuses wrappers, callbacks and options that hold the source's layers, as TeaCache's do, or can look them up."""
    layers = _layer_ids(stock)
    options = {**stock.model_options, **stock.model_options.get("transformer_options", {}), "transformer_options": None}
    for name, patch in (*options.items(), *stock.wrappers.items(), *stock.callbacks.items()):
        # Many a patch keeps its MODEL, for the sampling schedule alone.
        held = list(_held(patch, leaves=(ModelPatcher, BaseModel)))
        functions = [each for each in held if isinstance(each, FunctionType) and is_foreign(each)]
        has_model = any((each.model if isinstance(each, ModelPatcher) else each) is stock.model for each in held)
        words = (word for each in functions for word in (*names_in(each.__code__), *strings_in(each.__code__)))
        if any(id(each) in layers for each in held) or (has_model and any("diffusion_model" in w for w in words)):
            raise WanSprintError(f"Another node's {name} {MOVE_IT}{author_sentence(next(iter(functions), None))}")


def _layer_ids(stock: ModelPatcher) -> set[int]:
    """Returns the ids of the source's own modules and parameters, whichever branch's object patches are applied."""
    modules = [*stock.model.diffusion_model.modules(), *stock.object_patches_backup.values()]
    modules = [module for module in modules if isinstance(module, torch.nn.Module)]
    tensors = [tensor for module in modules for tensor in module._parameters.values() if tensor is not None]
    added = [patch for patch in stock.object_patches.values() if _has_no_weights(patch)]
    return set(map(id, modules + tensors)) - set(map(id, added))


def _has_no_weights(patch: object) -> bool:
    return isinstance(patch, torch.nn.Module) and next(patch.parameters(), None) is None


def _held(start: object, leaves: tuple[type, ...] = ()) -> Iterator[object]:
    """Yields an object and all that it refers to, breadth first. It does not look inside `leaves`."""
    pending = deque([start])
    seen: set[int] = set()
    while pending and len(seen) < MAX_OBJECTS:
        item = pending.popleft()
        yield item
        if id(item) not in seen and not isinstance(item, (type, ModuleType, Tensor, *leaves)):
            seen.add(id(item))
            pending += _held_by(item)


def _held_by(item: object) -> list[object]:
    if isinstance(item, FunctionType):  # Its globals are left out, since they lead everywhere.
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
    return gc.get_referents(item)
