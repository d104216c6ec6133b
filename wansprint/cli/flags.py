"""What the flags that several subcommands have come to."""

from argparse import Namespace
from pathlib import Path

import torch

from ..engine.recipe import Settings
from ..util.devices import default_dtype


def dtype_of(args: Namespace, device: torch.device) -> torch.dtype:
    """By default what the model's usual host computes in: ComfyUI for a file, and else diffusers."""
    if args.dtype:
        return getattr(torch, args.dtype)
    is_file = "model" in args and Path(args.model).expanduser().is_file()
    return torch.float16 if is_file and device.type != "cpu" else default_dtype(device)


def settings_of(args: Namespace) -> Settings:
    """`compile` takes no flags for attention, which needs no package."""
    attention, tolerance = getattr(args, "attention", None), getattr(args, "tolerance", 0.0)
    return Settings.of(args.quantize, args.compile, attention, args.keep_blocks, args.preset, args.options, tolerance)
