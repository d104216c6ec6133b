"""Wan's block on the engine, with diffusers' call signature. diffusers keeps its forward loop."""

from functools import partial
from threading import Thread, current_thread
from weakref import WeakKeyDictionary

import torch
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from torch import Tensor

from ..engine.builder import Engine
from ..engine.reporter import Topic
from ..engine.runner import ModelCall
from ..engine.ulysses import Ranks
from ..util.errors import WanSprintError
from ..wan.block import rotations_of

# diffusers takes the last so many tokens for the prompt, and those before for the image.
PROMPT_TOKENS = 512


class TransformerState:
    """What an optimized transformer's blocks and hooks share. It holds no module, so a model is freed at once."""

    def __init__(self, engine: Engine, ranks: Ranks | None) -> None:
        self.engine = engine
        """For the device that it ran on last."""
        self.ranks = ranks
        self.flat_weights = {kind: engine.flat_weights(kind) for kind in engine.runners}
        self._engines = {engine.device: engine}
        self._calls: WeakKeyDictionary[Thread, ModelCall] = WeakKeyDictionary()

    def begin_call(self, timestep: float) -> None:
        self._calls[current_thread()] = ModelCall(timestep=timestep, ranks=self.ranks)

    @property
    def call(self) -> ModelCall:
        """This thread's, since a service may call one model from several."""
        return self._calls.setdefault(current_thread(), ModelCall())

    @property
    def own_tokens(self) -> slice:
        return self.ranks.own(self.call.tokens) if self.ranks else slice(None)

    def engine_on(self, device: torch.device) -> Engine:
        if device not in self._engines:
            text = f"optimized for {self.engine.device}, and now set up again for {device}."
            self.engine.reporter.warn(Topic.GENERAL, text)
            self._engines[device] = self.engine.moved(device)
        self.engine = self._engines[device]
        return self._engines[device]


class SprintBlock(torch.nn.Module):
    """It has one parameter and no layers, so each of diffusers' kinds of offload moves it whole."""

    def __init__(self, state: TransformerState, index: int, flat: Tensor) -> None:
        super().__init__()
        self.state = state
        self.index = index
        self.flat = torch.nn.Parameter(flat, requires_grad=False)

    @torch.compiler.disable
    @torch.no_grad()
    def forward(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: tuple[Tensor, Tensor]
    ) -> Tensor:
        state = self.state
        engine = state.engine_on(hidden_states.device)
        x, context, e = (t.to(engine.dtype) for t in (hidden_states, encoder_hidden_states, temb))
        contexts = [context]
        if engine.config.image_layers:
            if context.shape[1] <= PROMPT_TOKENS:
                raise WanSprintError(f"This model needs image embeddings, and a prompt of {PROMPT_TOKENS} tokens.")
            contexts = [context[:, -PROMPT_TOKENS:], context[:, :-PROMPT_TOKENS]]
        cos, sin = (t[:, state.own_tokens, 0] for t in rotary_emb)
        freqs = rotations_of(cos[..., 0::2].float(), sin[..., 1::2].float())
        if state.call.rows is not None:
            state.call.rows = state.call.rows.to(x.device)
        kind = engine.kind(self.index)
        weights = partial(state.flat_weights[kind].unpack, self.flat.data)
        e = e if e.ndim == 4 else e[:, None]
        with torch.autocast(x.device.type, enabled=False):
            y = engine.runners[kind].run(state.call, self.index, weights, x, e, freqs, *contexts)
        return y.to(hidden_states.dtype)


# diffusers' caches look a block's class up here.
TransformerBlockRegistry.register(SprintBlock, TransformerBlockMetadata(return_hidden_states_index=0))
