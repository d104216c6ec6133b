"""The stand-in for diffusers' Wan block, with its call signature. diffusers keeps its forward loop."""

import torch
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from torch import Tensor

from ..errors import WanSprintError
from ..model.block import rotations_of
from .runtime import Runtime

# diffusers takes the last so many tokens for the prompt, and those before for the image.
PROMPT_TOKENS = 512


class SprintBlock(torch.nn.Module):
    """It has one parameter and no layers, so each of diffusers' kinds of offload moves it whole."""

    def __init__(self, runtime: Runtime, kind: bool, bundle: Tensor) -> None:
        super().__init__()
        self.runtime, self.kind, self.bundle = runtime, kind, torch.nn.Parameter(bundle, requires_grad=False)

    @torch.compiler.disable
    @torch.no_grad()
    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> Tensor:
        runtime, programs = self.runtime, self.runtime.on(hidden_states.device)
        x, context, e = (t.to(programs.dtype) for t in (hidden_states, encoder_hidden_states, temb))
        contexts = [context]
        if programs.outline.image_layers:
            if context.shape[1] <= PROMPT_TOKENS:
                raise WanSprintError(f"This model needs image embeddings, and a prompt of {PROMPT_TOKENS} tokens.")
            contexts = [context[:, -PROMPT_TOKENS:], context[:, :-PROMPT_TOKENS]]
        cos, sin = (t[:, runtime.own_tokens, 0] for t in rotary_emb)
        freqs = rotations_of(cos[..., 0::2].float(), sin[..., 1::2].float())
        rows = None if runtime.call.rows is None else runtime.call.rows.to(x.device)
        weights, program = programs.weights(self.kind, self.bundle.data), runtime.program(programs, self.kind, x)
        with torch.autocast(x.device.type, enabled=False):
            y = program(weights, x, e if e.ndim == 4 else e[:, None], freqs, *contexts, rows=rows)
        return y.to(hidden_states.dtype)


# diffusers' caches look a block's class up here.
TransformerBlockRegistry.register(SprintBlock, TransformerBlockMetadata(return_hidden_states_index=0))
