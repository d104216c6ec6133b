"""What the flags that several subcommands have come to."""

from argparse import Namespace
from pathlib import Path

import torch

from ..settings import Account, Settings


def dtype_of(args: Namespace, device: torch.device) -> torch.dtype:
    """By default what the model's usual host computes in: ComfyUI for a file, and else diffusers."""
    if args.dtype:
        return getattr(torch, args.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if "model" in args and Path(args.model).expanduser().is_file() else torch.bfloat16


def settings_of(args: Namespace) -> Settings:
    """`compile` takes no flags for attention, which needs no package."""
    attention, tolerance = getattr(args, "attention", None), getattr(args, "tolerance", 0.0)
    return Settings.of(args.quantize, args.compile, attention, args.keep_blocks, args.preset, args.options, tolerance)


def told(account: Account) -> list[str]:
    return [*account.lines, *(f"Warning: {warning}" for warning in dict.fromkeys(account.warnings))]
