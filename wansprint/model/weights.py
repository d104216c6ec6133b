"""Linear layers' codes and scales, under the names that the graphs read."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..quantize.int8 import token_rotation


def scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def with_rotation(weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """INT8 layers take one more weight."""
    is_int8 = any(weight.dtype == torch.int8 for weight in weights.values())
    return {**weights, "rotation": token_rotation(device, dtype)} if is_int8 else dict(weights)
