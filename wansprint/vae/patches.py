"""Finds what makes a host's VAE compute something else than its tensors say. Such a VAE runs on the host's code."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

METHODS = ("forward", "_conv_forward")
TORCH_MODULES = (nn.Conv2d, nn.SiLU, nn.Dropout, nn.Upsample, nn.ZeroPad2d, nn.Sequential, nn.ModuleList)
SETTINGS = {"padding_mode": ("zeros",), "mode": ("nearest", "nearest-exact")}


def why_not_on(device: torch.device) -> str | None:
    return None if device.type in ("cpu", "cuda") else f"WanSprint's is untested on {device.type}"


def patches_on(vae: nn.Module, is_foreign: Callable[[Any], bool]) -> Iterator[str]:
    """Each in a few words. `is_foreign` tells whether a function is neither the host's nor torch's."""
    for path, module in vae.named_modules():
        kind = type(module)
        if kind.__module__.startswith("torch.") and kind not in TORCH_MODULES and not path.endswith("shortcut"):
            yield f"{path} is {kind.__name__}"
        for name in METHODS:
            own = getattr(kind, name, None)
            # accelerate's hook only moves tensors, and keeps what it wraps.
            now = getattr(module, "_old_forward" if name == "forward" and hasattr(module, "_hf_hook") else name, None)
            if getattr(now, "__func__", now) is not own or (own is not None and is_foreign(own)):
                yield f"{path or 'it'} runs other code"
        if module._forward_hooks or module._forward_pre_hooks:
            yield f"{path or 'it'} has a hook"
        for name, usual in SETTINGS.items() if isinstance(module, nn.Conv2d | nn.Conv3d | nn.Upsample) else ():
            if (value := getattr(module, name, usual[0])) not in usual:
                yield f"{path} has the {name} {value}"
        for name, weight in module.named_parameters(path, recurse=False):
            if type(weight.data) is not Tensor or not weight.is_floating_point():
                yield f"{name} is quantized"
