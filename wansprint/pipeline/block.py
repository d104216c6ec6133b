"""The stand-in for diffusers' Wan block, with its call signature. diffusers keeps its forward loop."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from torch import Tensor

from ..attention.guard import Tally
from ..devices import free_memory
from ..errors import WanSprintError
from ..model.block import BlockProgram, in_groups, no_pause, rotations_of
from ..model.programs import Programs
from ..parallel.ranks import Ranks
from ..parallel.ulysses import Ulysses
from ..settings import Account, no_progress

log = logging.getLogger(__name__)

# diffusers takes the last so many tokens for the prompt, and those before for the image.
PROMPT_TOKENS = 512


@dataclass
class Runtime:
    """What one transformer's blocks and hooks share. It refers to none of them."""

    tally: Tally
    ranks: Ranks | None
    programs: dict[torch.device, Programs] = field(default_factory=dict)
    tokens: int = 0
    """Of this call, on all ranks together."""
    rows: Tensor | None = None
    """With a timestep for each token: which of the distinct ones each of this rank's tokens has."""
    fitted: dict[bool, BlockProgram] = field(default_factory=dict)
    """For this call."""

    @property
    def own_tokens(self) -> slice:
        return self.ranks.own(self.tokens) if self.ranks else slice(None)

    def on(self, device: torch.device) -> Programs:
        if device not in self.programs:
            earlier, account = next(iter(self.programs.values())), Account()
            log.warning("WanSprint: optimized for %s, and now set up again for %s.", earlier.device, device)
            programs = earlier.moved(device)
            programs.build(self.tally, account, no_progress)
            for warning in account.warnings:
                log.warning("WanSprint: %s", warning)
            self.programs[device] = programs
        return self.programs[device]

    def program(self, programs: Programs, kind: bool, x: Tensor) -> BlockProgram:
        """Split to fit the memory that is free at a call's first block."""
        if kind not in self.fitted:
            program, footprint, (batch, tokens, _) = programs.programs[kind], programs.footprint(kind), x.shape
            room = free_memory(x.device) - (batch - 1) * tokens * footprint.row
            chunk, group = footprint.fitting(tokens, program.chunk, room)[0]
            if self.ranks:
                # Every rank has to make the same exchanges, whatever its memory. So heads are grouped only after them.
                attention = partial(in_groups, program.self_attention, -(-group // self.ranks.size), no_pause)
                program, group = (
                    replace(program, self_attention=Ulysses(self.ranks, self.tokens, attention)),
                    program.heads,
                )
            self.fitted[kind] = replace(program, chunk=chunk, group=group)
        return self.fitted[kind]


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
        rows = None if runtime.rows is None else runtime.rows.to(x.device)
        weights, program = programs.weights(self.kind, self.bundle.data), runtime.program(programs, self.kind, x)
        with torch.autocast(x.device.type, enabled=False):
            y = program(weights, x, e if e.ndim == 4 else e[:, None], freqs, *contexts, rows=rows)
        return y.to(hidden_states.dtype)


# diffusers' caches look a block's class up here.
TransformerBlockRegistry.register(SprintBlock, TransformerBlockMetadata(return_hidden_states_index=0))
