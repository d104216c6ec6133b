"""From a stock MODEL or CLIP to one of ours."""

import logging
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from .limits import prepare_sampling
from .notes import Role
from .patcher import SprintPatcher
from .rebind import rebound_patches, tied_functions
from .refusals import check_adoptable
from .shell import make_shell
from .shell_patcher import ShellPatcher
from .source import Source
from .step_time import time_steps

Ours = TypeVar("Ours", bound=ShellPatcher)

# What belongs to a patcher's module. Everything else is a setting of the branch, and is taken over.
MODULE_STATE = {
    "model",
    "parent",  # if it led to the stock patcher, our weights would survive an unload
    "size",
    "backup",
    "backup_buffers",
    "object_patches_backup",
    "pinned",
    "hook_backup",
    "cached_hook_patches",
    "current_hooks",
    "cached_patcher_init",
    "clone_base_uuid",
}

# One shell for each loaded file, so that our branches replace each other in VRAM as stock clones do.
_roots: weakref.WeakValueDictionary[int, ShellPatcher] = weakref.WeakValueDictionary()


def adopt(model: ModelPatcher) -> SprintPatcher:
    """A clone that is safe to change."""
    if isinstance(model, SprintPatcher):
        return model.clone()
    check_adoptable(model)
    adopted = over_shell(model, SprintPatcher, lambda: make_shell(Source(model)))
    adopted.object_patches = rebound_patches(model, adopted.model)
    adopted.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare_sampling)
    adopted.add_wrapper(WrappersMP.SAMPLER_SAMPLE, time_steps)
    for name in tied_functions(model):
        text = f"Another node's {name} holds the original layers, and may have no effect here."
        adopted.note(Role.FIRST, f"Warning: {text} Put that node after WanSprint's nodes.", logging.WARNING)
    return adopted


def over_shell(stock: ModelPatcher, kind: type[Ours], make: Callable[[], torch.nn.Module]) -> Ours:
    """A patcher with the settings of `stock`, over the shell of its module."""
    root = _roots.get(id(stock.model))  # a root keeps its source alive, so the id cannot be reused
    if root is None:
        root = _roots[id(stock.model)] = kind(make(), stock.load_device, stock.offload_device)
    adopted, settings = root.clone(), stock.clone()
    for name in vars(adopted).keys() & vars(settings).keys() - MODULE_STATE:
        setattr(adopted, name, getattr(settings, name))
    return adopted
