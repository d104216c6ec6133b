"""Small tensors that are made once and kept."""

import torch
from torch import Tensor


def lasting(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, in the default stream's memory: the current stream may be a green context's, and end first."""
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.stream(torch.cuda.default_stream(device)):
        return tensor.to(device)
