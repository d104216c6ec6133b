"""Turns the flags that several subcommands share into the engine's settings."""

from argparse import Namespace
from pathlib import Path

import torch

from ..engine.recipe import Settings, settings_for
from ..util.devices import default_dtype, file_dtype


def dtype_of(args: Namespace, device: torch.device) -> torch.dtype:
    """Returns --dtype, or else what the model's usual host computes in: ComfyUI for a file, diffusers otherwise."""
    if args.dtype:
        return getattr(torch, args.dtype)
    is_file = "model" in args and Path(args.model).expanduser().is_file()
    return file_dtype(device) if is_file else default_dtype(device)


def settings_of(args: Namespace) -> Settings:
    """Returns the quality's settings, with those that flags override. Not every subcommand has every flag."""
    usual = vars(settings_for(getattr(args, "quality", None) or "balanced"))
    given = {name: value for name, value in vars(args).items() if name in usual and value is not None}
    return Settings.of(**usual | given)
