"""Holds WanSprint's engine, its diffusers API and its command line. It is plain PyTorch, and never imports ComfyUI."""

import importlib
from typing import TYPE_CHECKING

from .util.errors import WanSprintError
from .util.versions import __version__

if TYPE_CHECKING:
    from .engine.report import Report
    from .lora.request import Lora
    from .pipeline.adapters import set_loras
    from .pipeline.optimize import optimize

__all__ = ["Lora", "Report", "WanSprintError", "__version__", "optimize", "set_loras"]

# These are imported on first use, since torch and diffusers take seconds, and ComfyUI's nodes need no diffusers.
_HOMES = {
    "Lora": ".lora.request",
    "Report": ".engine.report",
    "optimize": ".pipeline.optimize",
    "set_loras": ".pipeline.adapters",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
