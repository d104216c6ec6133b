"""Whether Triton can build and launch a kernel."""

import torch

from ..util.errors import first_line


def triton_failure(device: torch.device) -> str | None:
    """Runs the smallest one. A failure is not remembered, so that a mended machine needs no restart."""
    try:
        from .triton.launch import trial_error

        return None if trial_error(device) == 0 else "it gives wrong numbers"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # one that does not fit this machine may raise anything
        return first_line(error)


def triton_works(device: torch.device) -> bool:
    return device.type == "cuda" and triton_failure(device) is None
