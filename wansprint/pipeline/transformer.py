"""A transformer on the engine: its blocks, the hooks around them, and what can no longer be done to it.

diffusers keeps its forward loop.
"""

from collections.abc import Callable
from functools import partial
from threading import Thread, current_thread
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from diffusers import FirstBlockCacheConfig, MagCacheConfig, WanTransformer3DModel
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..attention.context import TokenLayout, conditioning_frames
from ..engine.block import Weights, rotations_of
from ..engine.builder import Engine
from ..engine.recipe import block_prefix
from ..engine.reporter import Topic
from ..engine.runner import ModelCall
from ..engine.sampling import SamplingState
from ..engine.specs import PROMPT, TIMESTEPS
from ..engine.ulysses import Ranks, check_shares
from ..util.codes import Code
from ..util.devices import free_memory
from ..util.errors import WanSprintError
from ..wan.config import WanConfig
from ..weights.store import WeightStore
from .source import SourceFiles

# Blocks stay on a card only while they leave this much free. It runs a 480p job of the 14B model in one piece.
SPARE_VRAM = 6 << 30
# diffusers takes the last so many tokens for the prompt, and those before for the image.
PROMPT_TOKENS = 512
# A model keeps its FusedLoras in this attribute.
LORAS = "wansprint_loras"

ARGUMENTS = ("hidden_states", "timestep", "encoder_hidden_states", "encoder_hidden_states_image")
# These skip whole blocks. The others work on attention layers, which our blocks do not have.
BLOCK_CACHES = (FirstBlockCacheConfig, MagCacheConfig)


# These methods would be ignored, or do half of their job. Each has what it is for, and the way out.
NO_ATTENTION = ("change its attention", "Choose it with optimize.")
NO_RANKS = ("share a VACE or Animate video among ranks", "Give each rank videos of its own.")
REFUSED = {
    "add_adapter": ("train a LoRA", "load_lora_weights and wansprint.set_loras add a trained one."),
    "set_attention_backend": NO_ATTENTION,
    "set_attn_processor": NO_ATTENTION,
    "enable_layerwise_casting": ("cast its layers", "optimize's quantize saves as much memory."),
    "save_pretrained": ("be saved", "Use `wansprint bake`, or optimize with nothing but LoRAs."),
}


def has_room(device: torch.device, size: int) -> bool:
    return free_memory(device) >= size + SPARE_VRAM


class TransformerState:
    """What an optimized transformer's blocks and hooks share. It holds no module, so a model is freed at once."""

    def __init__(self, engine: Engine, store: WeightStore, ranks: Ranks | None) -> None:
        self.engine = engine
        """The engine for the device that the model ran on last."""
        self.store = store
        self.ranks = ranks
        self._engines = {engine.device: engine}
        self._calls: WeakKeyDictionary[Thread, ModelCall] = WeakKeyDictionary()
        self._last_calls: WeakKeyDictionary[Thread, WeakTensorKeyDictionary] = WeakKeyDictionary()

    def begin_call(self, prompt: Tensor, timestep: float, given: tuple[int, ...]) -> None:
        """Starts a call. diffusers marks no sampling, so calls with one prompt at falling timesteps count as one."""
        last_calls = self._last_calls.setdefault(current_thread(), WeakTensorKeyDictionary())
        last = last_calls.get(prompt)
        sampling = last.sampling if last and timestep < last.timestep else SamplingState()
        layout = TokenLayout(conditioning_frames=given)
        call = ModelCall(layout, timestep, self.engine.config.blocks, ranks=self.ranks, sampling=sampling)
        call.reserved = self.store.still_needs
        self.store.restream()
        self._calls[current_thread()] = last_calls[prompt] = call

    @property
    def call(self) -> ModelCall:
        """This thread's call, since a service may call one model from several."""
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
        if device != self.store.device:
            self.store.move_to(device)
        return self._engines[device]

    def make_room(self, batch: int) -> None:
        """Moves blocks from the card to RAM if this call's tokens need more than is free. They are then streamed."""
        tokens = len(range(self.call.tokens)[self.own_tokens])
        need = max(runner.usual_need(batch, tokens) for runner in self.engine.runners.values())
        short = need + self.store.still_needs() - free_memory(self.store.device)
        if short > 0 and self.store.unload(short):
            self.store.unload(need + self.store.still_needs() - free_memory(self.store.device))  # for streaming itself


class SprintBlock(torch.nn.Module):
    """Our block. It has one parameter and no layers, so each of diffusers' kinds of offload moves it whole."""

    def __init__(self, state: TransformerState, index: int, flat: Tensor) -> None:
        super().__init__()
        self.state = state
        self.index = index
        self.prefix = block_prefix(state.engine.config, index)
        self.flat = torch.nn.Parameter(flat, requires_grad=False)
        state.store.adopt(self.prefix, state.engine.config.block_shapes, self._parameters)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SprintBlock":
        """This is what `to` calls. A block that does not fit on the card stays where it is, and is streamed."""
        target = fn(self.flat.new_empty(0)).device
        if target != self.flat.device and not has_room(target, self.flat.nbytes):
            return self
        return super()._apply(fn, recurse)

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
        y = engine.run_block(engine.kind(self.index), state.call, self.index, self._weights, x, e, freqs, *contexts)
        return y.to(hidden_states.dtype)

    def _weights(self, unquantized: bool) -> Weights:
        store = self.state.store
        names = self.state.engine.config.block_shapes
        if not unquantized:
            return store.block(self.prefix, names)
        assert isinstance(store.source, SourceFiles)
        try:
            with store.source.opened():
                return store.block(self.prefix, names, unquantized=True)
        except WanSprintError as error:
            raise WanSprintError(
                f"{self.state.engine.block_name(self.index)} loses too much in 8 bits, and its 16-bit weights cannot "
                "be read. Load the model again, and give optimize that block in keep_blocks, or the model's files as "
                "source."
            ) from error


class SprintVaceBlock(torch.nn.Module):
    """Runs our block on the control tokens, between the stock block's two projections."""

    def __init__(self, block: SprintBlock, stock: Any) -> None:
        super().__init__()
        self.proj_in = stock.proj_in
        self.block = block
        self.proj_out = stock.proj_out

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


def our_blocks(model: torch.nn.Module) -> list[SprintBlock]:
    return [module for module in model.modules() if isinstance(module, SprintBlock)]


def ranks_of(model: Any) -> Ranks | None:
    """Returns the ranks that share a model's videos, if it has our blocks."""
    return next((block.state.ranks for block in our_blocks(model)), None)


def _refuse(what: str, way_out: str, /, *_: object, **__: object) -> NoReturn:
    raise WanSprintError(f"A transformer that WanSprint has optimized cannot {what}. {way_out}")


def _enable_parallelism(state: TransformerState, *, config: Any, cp_plan: object = None) -> None:
    """Serves diffusers' own way to ask for Ulysses. Its hooks would find no attention layer, so ours do the work."""
    wanted = getattr(config, "context_parallel_config", config)
    if cp_plan or getattr(config, "tensor_parallel_config", None) or getattr(wanted, "ring_degree", 0) != 1:
        _refuse("use ring attention, tensor parallelism or a cp_plan", "Give only a ulysses_degree.")
    ranks = Ranks(wanted.mesh["ulysses"].get_group()) if wanted.mesh else Ranks.join(state.engine.device)
    if ranks.size != wanted.ulysses_degree:
        raise WanSprintError(f"ulysses_degree is {wanted.ulysses_degree}, and there are {ranks.size} ranks.")
    check_shares(ranks, state.engine.config.heads, "heads")
    state.ranks = ranks


def attach_hooks(model: WanTransformer3DModel, state: TransformerState) -> None:
    """Finishes a model whose blocks have been replaced. Its class stays, since `from_pipe` passes over a subclass."""
    vars(model).update({method: partial(_refuse, *words) for method, words in REFUSED.items()})
    is_plain = type(model) is WanTransformer3DModel
    model.enable_parallelism = partial(_enable_parallelism, state) if is_plain else partial(_refuse, *NO_RANKS)
    model.requires_grad_(False)
    model.register_forward_pre_hook(partial(_before_call, state), with_kwargs=True)
    model.register_forward_hook(partial(_after_call, state), always_call=True)
    model.patch_embedding.register_forward_hook(partial(_own_tokens, state))
    model.condition_embedder.register_forward_pre_hook(partial(_distinct_timesteps, state), with_kwargs=True)
    model.condition_embedder.register_forward_hook(partial(_timestep_of_each_token, state))
    model.proj_out.register_forward_hook(partial(_all_tokens, state))


def _before_call(
    state: TransformerState, model: WanTransformer3DModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    given = dict(zip((*ARGUMENTS, "control_hidden_states"), args, strict=False)) | kwargs
    tokens = given["encoder_hidden_states"].shape[1]
    if tokens > PROMPT.most:
        raise WanSprintError(f"The prompt has {tokens:,} tokens, and WanSprint's limit is {PROMPT.most:,}.")
    if model.is_cache_enabled and not isinstance(model._cache_config, BLOCK_CACHES):
        way_out = "Call disable_cache(). FirstBlockCacheConfig and MagCacheConfig work."
        _refuse(f"use {type(model._cache_config).__name__}", way_out)
    # Reading these waits for the card, so only a recipe that needs them gets them.
    plan = state.engine.recipe.attention
    frames = _conditioning_frames(state.engine.config, given) if plan and plan.mode == "sparse" else ()
    is_checked = plan or state.engine.recipe.quantization
    state.begin_call(given["encoder_hidden_states"], float(given["timestep"].max()) if is_checked else 0.0, frames)
    ranks = state.ranks
    if ranks is None:
        return
    if model.is_cache_enabled:
        raise WanSprintError("With several ranks, each would skip other blocks. Call disable_cache(), or use one rank.")
    names = ("latents", "timesteps", "prompt embeddings", "image embeddings")
    tensors = (torch.zeros(1) if given.get(name) is None else given[name] for name in ARGUMENTS)
    ranks.check_same(dict(zip(names, tensors, strict=True)), state.engine.device)


def _after_call(state: TransformerState, *_: object) -> None:
    """Frees the block that was copied ahead."""
    state.store.restream()


def _conditioning_frames(config: WanConfig, arguments: dict[str, Any]) -> tuple[int, ...]:
    control = arguments.get("control_hidden_states") if config.vace_blocks else None
    return conditioning_frames(arguments["hidden_states"], arguments["timestep"], config.latents, control)


def _own_tokens(state: TransformerState, _: torch.nn.Module, __: object, embedded: Tensor) -> Tensor:
    """Notes the video's size, and keeps this rank's tokens. The model would flatten the video's axes next anyway."""
    frames, rows, columns = embedded.shape[2:]
    state.call.layout = state.call.layout._replace(grid=(frames, rows, columns))
    state.call.ranks = state.ranks
    state.call.rows = None
    if state.ranks:
        check_shares(state.ranks, state.call.tokens, "tokens")
    state.make_room(len(embedded))
    return embedded.flatten(2)[:, :, state.own_tokens] if state.ranks else embedded


def _distinct_timesteps(
    state: TransformerState, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Wan 2.2's 5B model gets a timestep for each token, of which one or two differ. Only those are embedded."""
    length = kwargs.get("timestep_seq_len")
    if length is None:
        return args, kwargs
    if length not in (1, state.call.tokens):
        raise WanSprintError(f"There are {length:,} timesteps for {state.call.tokens:,} tokens.")
    distinct, rows = args[0].view(-1, length).expand(-1, state.call.tokens).unique(dim=1, return_inverse=True)
    count = distinct.shape[1]
    if count > TIMESTEPS.most:
        raise WanSprintError(f"The tokens have {count:,} different timesteps. WanSprint's limit is {TIMESTEPS.most:,}.")
    state.call.rows = rows[state.own_tokens].int()
    return (distinct.flatten(), *args[1:]), {**kwargs, "timestep_seq_len": count}


def _timestep_of_each_token(
    state: TransformerState, _: torch.nn.Module, __: object, results: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Gives the head a timestep for each token. The blocks take only the distinct ones."""
    temb, *rest = results
    return results if state.call.rows is None else (temb[:, state.call.rows.to(temb.device)], *rest)


def _all_tokens(state: TransformerState, _: torch.nn.Module, __: object, own: Tensor) -> Tensor:
    """Gathers all ranks' tokens after the head, where a token is at its smallest."""
    return state.ranks.gather(own.transpose(0, 1), state.call.tokens).transpose(0, 1) if state.ranks else own
