"""Turns the flags that several subcommands share into the engine's settings."""

from argparse import Namespace
from pathlib import Path

import torch

from ..engine.recipe import Settings
from ..util.devices import default_dtype


def dtype_of(args: Namespace, device: torch.device) -> torch.dtype:
    """Returns --dtype, or else what the model's usual host computes in: ComfyUI for a file, diffusers otherwise."""
    if args.dtype:
        return getattr(torch, args.dtype)
    is_file = "model" in args and Path(args.model).expanduser().is_file()
    return torch.float16 if is_file and device.type != "cpu" else default_dtype(device)


def settings_of(args: Namespace) -> Settings:
    # `wansprint compile` has no flags for attention or the forecast, which need no compiled package.
    attention = getattr(args, "attention", None)
    tolerance = getattr(args, "tolerance", 0.0)
    forecast = getattr(args, "forecast", None)
    return Settings.of(
        args.quantize, args.compile, attention, args.keep_blocks, args.preset, args.options, tolerance, forecast
    )
