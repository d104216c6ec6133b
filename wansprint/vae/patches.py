"""Finds what makes a host's VAE compute something else than its tensors say. Such a VAE runs on the host's code."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

METHODS = ("forward", "_conv_forward")
SETTINGS = (bool, int, float, str, tuple, list, type(None))
BOOKKEEPING = frozenset(vars(nn.Module()))


def why_not_on(device: torch.device) -> str | None:
    return None if device.type in ("cpu", "cuda") else f"WanSprint's is untested on {device.type}"


def patches_on(vae: nn.Module, built: nn.Module, is_foreign: Callable[[Any], bool]) -> Iterator[str]:
    """Gives each in a few words.

    `built` is a new VAE of the same sizes, and `is_foreign` tells whether a function is neither the host's nor torch's.
    """
    modules, originals = (dict(each.named_modules(remove_duplicate=False)) for each in (vae, built))
    yield from (f"{path} is gone" for path in originals if path not in modules)
    for path, module in modules.items():
        if (kind := type(module)) is not type(original := originals.get(path)):
            yield f"{path or 'it'} is {kind.__name__}"
        for name in METHODS:
            own = getattr(kind, name, None)
            # accelerate's hook only moves tensors, and keeps what it wraps.
            now = getattr(module, "_old_forward" if name == "forward" and hasattr(module, "_hf_hook") else name, None)
            if getattr(now, "__func__", now) is not own or (own is not None and is_foreign(own)):
                yield f"{path or 'it'} runs other code"
        if module._forward_hooks or module._forward_pre_hooks:
            yield f"{path or 'it'} has a hook"
        # The VAE itself holds the host's own state, and so do ComfyUI's names.
        for name, value in vars(original).items() if path and original is not None else ():
            is_setting = isinstance(value, SETTINGS) and name not in BOOKKEEPING and "comfy" not in name
            if is_setting and not _is_same(now := getattr(module, name, None), value):
                yield f"{path} has the {name} {now}"
        for name, weight in module.named_parameters(path, recurse=False):
            if type(weight.data) is not Tensor or not weight.is_floating_point():
                yield f"{name} is quantized"


def _is_same(value: object, known: object) -> bool:
    return isinstance(value, SETTINGS) and value == known
