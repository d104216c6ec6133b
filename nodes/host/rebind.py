"""Moves another pack's patches on layers, such as Wan NAG's, from the loader's module to the shell."""

import gc
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...wansprint.errors import WanSprintError
from .refusals import MOVE_IT

# A patch is searched this far for the source's layers. Real ones hold on to a few dozen objects.
MAX_OBJECTS = 10_000


def rebound_patches(stock: ModelPatcher, shell: torch.nn.Module) -> dict[str, Any]:
    """A method that reaches layers only through `self` works on ours too. Any other patch would run the source's."""
    patches = dict(stock.object_patches)
    keys = [key for key in patches if key.startswith("diffusion_model")]
    if not keys:
        return patches
    originals, ours, layers = dict(stock.model.named_modules()), dict(shell.named_modules()), _layers(stock)
    for key in keys:
        patch, owner = patches[key], key.rpartition(".")[0]
        bound = isinstance(patch, MethodType) and owner in ours and patch.__self__ is originals.get(owner)
        if not bound or _reaches(patch.__func__, layers, leaves=()):
            raise WanSprintError(f"The patch on {key} {MOVE_IT}")
        patches[key] = MethodType(patch.__func__, ours[owner])
    return patches


def tied_functions(stock: ModelPatcher) -> Iterator[str]:
    """Wrappers and the like that hold the source's layers, as TeaCache's does. Only their authors know what for."""
    layers = _layers(stock)
    options = {**stock.model_options, **stock.model_options.get("transformer_options", {}), "transformer_options": None}
    for name, held in {**options, **stock.wrappers, **stock.callbacks}.items():
        # Many a stock patch keeps its MODEL, for the sampling schedule.
        if _reaches(held, layers, leaves=(ModelPatcher, BaseModel)):
            yield name


def _layers(stock: ModelPatcher) -> set[int]:
    modules = stock.model.diffusion_model.modules()
    return {id(part) for module in modules for part in (module, *module._parameters.values()) if part is not None}


def _reaches(start: object, layers: set[int], leaves: tuple[type, ...]) -> bool:
    pending = deque([start])
    seen: set[int] = set()
    while pending and len(seen) < MAX_OBJECTS:
        item = pending.popleft()
        if id(item) in layers:
            return True
        if id(item) not in seen and not isinstance(item, (type, ModuleType, Tensor, *leaves)):
            seen.add(id(item))
            pending += _held_by(item)
    return False


def _held_by(item: object) -> list[object]:
    if isinstance(item, FunctionType):  # without its globals, which lead everywhere
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
    return gc.get_referents(item)
