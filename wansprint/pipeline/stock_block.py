"""diffusers' own block, for the Doctor to time."""

import torch
from torch import Tensor

from ..doctor.speed import Block
from ..util.libraries import required
from ..wan.config import WanConfig
from ..wan.names import to_diffusers


def diffusers_block(config: WanConfig, weights: dict[str, Tensor], device: torch.device) -> Block:
    kind = required("diffusers.models.transformers.transformer_wan").WanTransformerBlock
    with torch.device("meta"):
        module = kind(config.width, config.feed_forward, config.heads, cross_attn_norm=True)
    prefix = "blocks.0."
    named = {to_diffusers(prefix + name).removeprefix(prefix): t.to(device) for name, t in weights.items()}
    module.load_state_dict(named, assign=True)

    def run(x: Tensor, e: Tensor, freqs: Tensor, prompt: Tensor) -> Tensor:
        cos_and_sin = tuple(freqs[:, :, None, :, i, 0].repeat_interleave(2, dim=-1) for i in (0, 1))
        return module(x, prompt, e[:, 0], cos_and_sin)

    return run
