"""The constant that a model's own parameters add to the input of each of a block's layers.

Rounding to 8 bits costs a share of the whole input, its constant part included. So a layer subtracts this centre before
it rounds, and adds the centre's product with the unrounded weight to its bias. Any centre gives the same function.
"""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ..quant.format import Format

TIME_BIAS = "time_projection.1.bias"
CONTEXT_BIASES = {"": "text_embedding.2.bias", "_img": "img_emb.proj.4.bias"}
"""The last biases that the prompt and the image pass, by the suffix of the layers that then take them."""


def is_centred(weight: str, format: Format) -> bool:
    """Tells whether a block's weight has a centre. The layer after GELU has none, since no parameter adds to that."""
    return format.worst_layer_error is not None and not weight.endswith("ffn.2.weight")


def parameters_for(block: str, present: Container[str]) -> list[str]:
    """Names the model's parameters that a block's centres are made from. `block` is a prefix such as `blocks.0.`."""
    contexts = [kind for kind in CONTEXT_BIASES if f"{block}cross_attn.k{kind}.weight" in present]
    layers = ["self_attn.v", *(f"cross_attn.v{kind}" for kind in contexts)]
    own = ["modulation", "norm3.bias", *(f"{layer}.{part}" for layer in layers for part in ("bias", "weight"))]
    return [TIME_BIAS, *(CONTEXT_BIASES[kind] for kind in contexts), *(block + name for name in own)]


def centres_of(block: str, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the centres by the names of the layers' weights, from the `parameters_for` the block in fp32."""

    def values(layer: str, centre: Tensor) -> Tensor:
        return torch.addmv(parameters[f"{block}{layer}.bias"], parameters[f"{block}{layer}.weight"], centre)

    shifts = parameters[f"{block}modulation"][0] + parameters[TIME_BIAS].view(6, -1)
    centres = {f"self_attn.{letter}": shifts[0] for letter in "qkv"}
    # Attention averages V, so a constant in V is also one in its result.
    centres["self_attn.o"] = values("self_attn.v", shifts[0])
    centres["cross_attn.q"] = parameters[f"{block}norm3.bias"]
    centres["ffn.0"] = shifts[3]
    contexts = [kind for kind, bias in CONTEXT_BIASES.items() if bias in parameters]
    for kind in contexts:
        centres[f"cross_attn.k{kind}"] = centres[f"cross_attn.v{kind}"] = parameters[CONTEXT_BIASES[kind]]
    attended = [values(f"cross_attn.v{kind}", centres[f"cross_attn.v{kind}"]) for kind in contexts]
    centres["cross_attn.o"] = torch.stack(attended).sum(0)
    return {f"{block}{layer}.weight": centre for layer, centre in centres.items()}
