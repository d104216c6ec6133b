"""The hard variant: the same function, with the outliers that large models have and this one lacks.

A few channels of V and of the linear layers' inputs are made many times the rest, and the next matrix undoes that. The
input of the feed-forward's second layer stays as it is, since no factor passes through GELU.
"""

import torch
from torch import Tensor

from ..random_wan import Tensors

# No powers of two, which floating point would not notice. Two fall in each head.
FACTORS = {7: 12.0, 90: 50.0, 141: 20.0, 230: 35.0}


def with_outliers(weights: Tensors, lora: Tensors) -> tuple[Tensors, Tensors]:
    """The transformer, and the LoRA that does to it what `lora` does to the plain one."""
    gain = torch.ones(len(weights["patch_embedding.bias"]))
    gain[list(FACTORS)] = torch.tensor(list(FACTORS.values()))
    # The rows of the modulation are a shift, a scale and a gate, twice.
    modulation = torch.stack([gain, gain, torch.ones_like(gain)] * 2)
    outputs = {"text_embedding.2": gain, "time_projection.1": modulation.flatten()}
    outputs |= dict.fromkeys(("self_attn.v", "cross_attn.v", "norm3"), gain)
    undoing = (*(f"{kind}_attn.{letter}" for kind in ("self", "cross") for letter in "qkvo"), "ffn.0")

    def changed(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.float()
        if name.startswith("blocks.") and name.endswith(".modulation"):
            one = torch.tensor([0.0, 1.0, 0.0] * 2)[:, None]  # a block multiplies by one plus the scale
            return (tensor + one) * modulation - one
        for layer, factors in outputs.items():
            if f"{layer}." in name and "lora_down" not in name:
                tensor = tensor * factors.view(-1, *[1] * (tensor.ndim - 1))
        if any(f"{layer}." in name for layer in undoing) and tensor.ndim == 2 and "lora_up" not in name:
            tensor = tensor / gain
        return tensor

    variant, variant_lora = (
        {name: changed(name, tensor).half() for name, tensor in file.items()} for file in (weights, lora)
    )
    return variant, variant_lora
