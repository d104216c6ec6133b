"""Moves another pack's patches on layers, such as Wan NAG's, from the loader's module to the shell."""

import gc
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...wansprint.errors import WanSprintError
from .refusals import MOVE_IT

# A patch that holds on to more objects than this is not searched to the end, and so is refused.
MAX_OBJECTS = 10_000


def rebound_patches(stock: ModelPatcher, shell: torch.nn.Module) -> dict[str, Any]:
    """A method that reaches layers only through `self` works on ours too. Any other patch would run the source's."""
    patches = dict(stock.object_patches)
    keys = [key for key in patches if key.startswith("diffusion_model")]
    originals = dict(stock.model.named_modules()) if keys else {}
    parts = (part for module in originals.values() for part in (module, *module._parameters.values()))
    forbidden = {id(part) for part in parts if part is not None}
    ours = dict(shell.named_modules()) if keys else {}
    for key in keys:
        patch, owner = patches[key], key.rpartition(".")[0]
        bound = isinstance(patch, MethodType) and owner in ours and patch.__self__ is originals.get(owner)
        if not bound or _reaches(patch.__func__, forbidden):
            raise WanSprintError(f"The patch on {key} {MOVE_IT}")
        patches[key] = MethodType(patch.__func__, ours[owner])
    return patches


def _reaches(start: object, forbidden: set[int]) -> bool:
    pending = [start]
    seen: set[int] = set()
    while pending:
        item = pending.pop()
        if id(item) in forbidden or len(seen) > MAX_OBJECTS:
            return True
        if id(item) not in seen and not isinstance(item, type | ModuleType | Tensor):
            seen.add(id(item))
            is_function = isinstance(item, FunctionType)  # whose globals lead everywhere
            pending += _captured(item) if is_function else gc.get_referents(item)
    return False


def _captured(function: Any) -> list[object]:
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
