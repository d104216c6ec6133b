"""A transformer on the engine: its blocks, the hooks around them, and what can no longer be done to it.

diffusers keeps its forward loop.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Thread, current_thread
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from diffusers import FirstBlockCacheConfig, MagCacheConfig, WanTransformer3DModel
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..attention.context import TokenLayout, given_frames
from ..engine.block_check import OutOfLine
from ..engine.builder import Engine
from ..engine.reporter import Topic
from ..engine.runner import ModelCall
from ..engine.sampling import SamplingState
from ..engine.specs import PROMPT, TIMESTEPS
from ..engine.ulysses import Ranks, check_shares
from ..util.codes import Code
from ..util.errors import WanSprintError
from ..wan.block import rotations_of
from ..wan.config import WanConfig
from ..weights.convert import WeightSpec, convert_all

# diffusers takes the last so many tokens for the prompt, and those before for the image.
PROMPT_TOKENS = 512
# The attribute in which a model keeps its FusedLoras.
LORAS = "wansprint_loras"

ARGUMENTS = ("hidden_states", "timestep", "encoder_hidden_states", "encoder_hidden_states_image")
# These skip whole blocks. The others work on attention layers, which our blocks do not have.
BLOCK_CACHES = (FirstBlockCacheConfig, MagCacheConfig)


# A method that would be ignored or do half of its job, what it is for, and the way out.
NO_ATTENTION = ("change its attention", "Choose it with optimize.")
NO_RANKS = ("share a VACE or Animate video among ranks", "Give each rank videos of its own.")
REFUSED = {
    "add_adapter": ("train a LoRA", "load_lora_weights and wansprint.set_loras add a trained one."),
    "set_attention_backend": NO_ATTENTION,
    "set_attn_processor": NO_ATTENTION,
    "enable_layerwise_casting": ("cast its layers", "optimize's quantize saves as much memory."),
    "save_pretrained": ("be saved", "Use `wansprint bake`, or optimize with nothing but LoRAs."),
}


class TransformerState:
    """What an optimized transformer's blocks and hooks share. It holds no module, so a model is freed at once."""

    def __init__(self, engine: Engine, ranks: Ranks | None) -> None:
        self.engine = engine
        """For the device that it ran on last."""
        self.ranks = ranks
        self.flat_weights = {kind: engine.flat_weights(kind) for kind in engine.runners}
        self._engines = {engine.device: engine}
        self._calls: WeakKeyDictionary[Thread, ModelCall] = WeakKeyDictionary()
        self._last_calls: WeakKeyDictionary[Thread, WeakTensorKeyDictionary] = WeakKeyDictionary()
        self.read_sources: Callable[[], dict[str, WeightSpec]] = dict
        """Gives the model's weights from their files, with the LoRAs that are fused."""

    def begin_call(self, prompt: Tensor, timestep: float, given: tuple[int, ...]) -> None:
        """diffusers does not tell where a sampling starts. It is the calls with one prompt at falling timesteps."""
        last_calls = self._last_calls.setdefault(current_thread(), WeakTensorKeyDictionary())
        last = last_calls.get(prompt)
        sampling = last.sampling if last and timestep < last.timestep else SamplingState()
        layout = TokenLayout(given_frames=given)
        call = ModelCall(layout, timestep, self.engine.config.blocks, ranks=self.ranks, sampling=sampling)
        self._calls[current_thread()] = last_calls[prompt] = call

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
            self.engine.reporter.warn(Topic.GENERAL, Code.DEVICE_CHANGED, text)
            self._engines[device] = self.engine.moved(device)
        self.engine = self._engines[device]
        return self._engines[device]


class SprintBlock(torch.nn.Module):
    """It has one parameter and no layers, so each of diffusers' kinds of offload moves it whole."""

    def __init__(self, state: TransformerState, index: int, path: str, flat: Tensor) -> None:
        super().__init__()
        self.state = state
        self.index = index
        self.path = path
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
        e = e if e.ndim == 4 else e[:, None]
        return self._run(engine, x, e, freqs, *contexts).to(hidden_states.dtype)

    def _run(self, engine: Engine, *inputs: Tensor) -> Tensor:
        kind, call = engine.kind(self.index), self.state.call
        weights = partial(self.state.flat_weights[kind].unpack, self.flat.data)
        if not call.is_kept(self.index):
            with suppress(OutOfLine):
                return engine.runners[kind].run(call, self.index, weights, *inputs)
        try:
            sources = self.state.read_sources()
        except WanSprintError as error:
            raise WanSprintError(
                f"{engine.block_name(self.index)} loses too much in 8 bits, and its 16-bit weights cannot be read. "
                "Load the model again, and give optimize that block in keep_blocks, or the model's files as source."
            ) from error
        return engine.run_in_16_bits(kind, call, self.index, partial(self._unquantized, engine, sources), *inputs)

    def _unquantized(self, engine: Engine, sources: Mapping[str, WeightSpec]) -> dict[str, Tensor]:
        names = engine.config.block_shapes
        specs = [replace(sources[f"{self.path}.{name}"], dtype=engine.dtype) for name in names]
        return {name: weight.qdata for name, weight in zip(names, convert_all(specs, engine.device), strict=True)}


class SprintVaceBlock(torch.nn.Module):
    """The same block on the control tokens, between the stock block's two projections."""

    def __init__(self, block: SprintBlock, stock: Any) -> None:
        super().__init__()
        self.proj_in, self.block, self.proj_out = stock.proj_in, block, stock.proj_out

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        control_hidden_states: Tensor,
        temb: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        control = control_hidden_states if self.proj_in is None else self.proj_in(control_hidden_states) + hidden_states
        control = self.block(control, encoder_hidden_states, temb, rotary_emb)
        return self.proj_out(control), control


# diffusers' caches look a block's class up here.
TransformerBlockRegistry.register(SprintBlock, TransformerBlockMetadata(return_hidden_states_index=0))


def _refuse(what: str, way_out: str, /, *_: object, **__: object) -> NoReturn:
    raise WanSprintError(f"A transformer that WanSprint has optimized cannot {what}. {way_out}")


def _enable_parallelism(state: TransformerState, *, config: Any, cp_plan: object = None) -> None:
    """diffusers' own way to ask for Ulysses. Its hooks would find no attention layer here, so ours do the work."""
    wanted = getattr(config, "context_parallel_config", config)
    if cp_plan or getattr(config, "tensor_parallel_config", None) or getattr(wanted, "ring_degree", 0) != 1:
        _refuse("use ring attention, tensor parallelism or a cp_plan", "Give only a ulysses_degree.")
    ranks = Ranks(wanted.mesh["ulysses"].get_group()) if wanted.mesh else Ranks.join(state.engine.device)
    if ranks.size != wanted.ulysses_degree:
        raise WanSprintError(f"ulysses_degree is {wanted.ulysses_degree}, and there are {ranks.size} ranks.")
    check_shares(ranks, state.engine.config.heads, "heads")
    state.ranks = ranks


def attach_hooks(model: WanTransformer3DModel, state: TransformerState) -> None:
    """For one whose blocks have been replaced. Its class stays, since `from_pipe` passes over a subclass."""
    vars(model).update({method: partial(_refuse, *words) for method, words in REFUSED.items()})
    is_plain = type(model) is WanTransformer3DModel
    model.enable_parallelism = partial(_enable_parallelism, state) if is_plain else partial(_refuse, *NO_RANKS)
    model.requires_grad_(False)
    model.register_forward_pre_hook(partial(_before_call, state), with_kwargs=True)
    model.patch_embedding.register_forward_hook(partial(_own_tokens, state))
    model.condition_embedder.register_forward_pre_hook(partial(_distinct_timesteps, state), with_kwargs=True)
    model.condition_embedder.register_forward_hook(partial(_timestep_of_each_token, state))
    model.proj_out.register_forward_hook(partial(_all_tokens, state))


def _before_call(
    state: TransformerState, model: WanTransformer3DModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    given = dict(zip((*ARGUMENTS, "control_hidden_states"), args, strict=False)) | kwargs
    if (tokens := given["encoder_hidden_states"].shape[1]) > PROMPT.most:
        raise WanSprintError(f"The prompt has {tokens:,} tokens, and WanSprint's limit is {PROMPT.most:,}.")
    if model.is_cache_enabled and not isinstance(model._cache_config, BLOCK_CACHES):
        way_out = "Call disable_cache(). FirstBlockCacheConfig and MagCacheConfig work."
        _refuse(f"use {type(model._cache_config).__name__}", way_out)
    # Reading these waits for the card, so only a recipe that needs them gets them.
    plan, timestep = state.engine.recipe.attention, given["timestep"]
    frames = _given_frames(state.engine.config, given) if plan and plan.mode == "sparse" else ()
    is_checked = plan or state.engine.recipe.quantization
    state.begin_call(given["encoder_hidden_states"], float(timestep.max()) if is_checked else 0.0, frames)
    state.read_sources = vars(model)[LORAS].read
    if (ranks := state.ranks) is None:
        return
    if model.is_cache_enabled:
        raise WanSprintError("With several ranks, each would skip other blocks. Call disable_cache(), or use one rank.")
    names = ("latents", "timesteps", "prompt embeddings", "image embeddings")
    tensors = (torch.zeros(1) if given.get(name) is None else given[name] for name in ARGUMENTS)
    ranks.check_same(dict(zip(names, tensors, strict=True)), state.engine.device)


def _given_frames(config: WanConfig, arguments: dict[str, Any]) -> tuple[int, ...]:
    control = arguments.get("control_hidden_states") if config.vace_blocks else None
    return given_frames(arguments["hidden_states"], arguments["timestep"], config.latents, control)


def _own_tokens(state: TransformerState, _: torch.nn.Module, __: object, embedded: Tensor) -> Tensor:
    """The model flattens the video's axes next, so that may be done here already."""
    frames, rows, columns = embedded.shape[2:]
    state.call.layout = state.call.layout._replace(grid=(frames, rows, columns))
    state.call.ranks, state.call.rows = state.ranks, None
    if state.ranks is None:
        return embedded
    check_shares(state.ranks, state.call.tokens, "tokens")
    return embedded.flatten(2)[:, :, state.own_tokens]


def _distinct_timesteps(
    state: TransformerState, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Wan 2.2's 5B model gets a timestep for each token, of which one or two differ. Only those are embedded."""
    if (length := kwargs.get("timestep_seq_len")) is None:
        return args, kwargs
    if length not in (1, state.call.tokens):
        raise WanSprintError(f"There are {length:,} timesteps for {state.call.tokens:,} tokens.")
    distinct, rows = args[0].view(-1, length).expand(-1, state.call.tokens).unique(dim=1, return_inverse=True)
    if (count := distinct.shape[1]) > TIMESTEPS.most:
        raise WanSprintError(f"The tokens have {count:,} different timesteps. WanSprint's limit is {TIMESTEPS.most:,}.")
    state.call.rows = rows[state.own_tokens].int()
    return (distinct.flatten(), *args[1:]), {**kwargs, "timestep_seq_len": count}


def _timestep_of_each_token(
    state: TransformerState, _: torch.nn.Module, __: object, results: tuple[Any, ...]
) -> tuple[Any, ...]:
    """The head takes one for each token. The blocks take the distinct ones."""
    temb, *rest = results
    return results if state.call.rows is None else (temb[:, state.call.rows.to(temb.device)], *rest)


def _all_tokens(state: TransformerState, _: torch.nn.Module, __: object, own: Tensor) -> Tensor:
    """After the head, where a token is at its smallest."""
    return state.ranks.gather(own.transpose(0, 1), state.call.tokens).transpose(0, 1) if state.ranks else own
