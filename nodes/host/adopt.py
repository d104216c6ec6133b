"""From any Wan MODEL to one of ours."""

import weakref

from comfy.model_patcher import ModelPatcher

from .patcher import SprintPatcher
from .refusals import check_adoptable
from .shell import make_shell
from .source import Source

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
_roots: weakref.WeakValueDictionary[int, SprintPatcher] = weakref.WeakValueDictionary()


def adopt(model: ModelPatcher) -> SprintPatcher:
    """A clone that is safe to change."""
    if isinstance(model, SprintPatcher):
        return model.clone()
    check_adoptable(model)
    root = _roots.get(id(model.model))  # a root keeps its source alive, so the id cannot be reused
    if root is None:
        root = _roots[id(model.model)] = SprintPatcher(
            make_shell(Source(model)), model.load_device, model.offload_device
        )
    adopted, settings = root.clone(), model.clone()
    for name in vars(adopted).keys() & vars(settings).keys() - MODULE_STATE:
        setattr(adopted, name, getattr(settings, name))
    return adopted
