"""Tests whether Triton can build and launch a kernel on this machine."""

from functools import partial

import torch

from ..util.errors import first_line
from .select import selector


def start_triton(device: torch.device) -> None:
    """Makes the first trial in the background. Triton takes up to two seconds to look at the machine."""
    if device.type == "cuda":
        selector.start_building({(start_triton, device): partial(_trial_error, device)})


def triton_failure(device: torch.device) -> str | None:
    """Runs a minimal kernel and returns why it failed, if it did. Nothing is cached, so a fix needs no restart."""
    selector.wait_for([(start_triton, device)])
    try:
        return None if _trial_error(device) == 0 else "it gives wrong numbers"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A Triton that does not fit this machine may raise anything.
        return first_line(error)


def triton_works(device: torch.device) -> bool:
    return device.type == "cuda" and triton_failure(device) is None


def _trial_error(device: torch.device) -> float:
    from .triton.launch import trial_error

    return trial_error(device)
