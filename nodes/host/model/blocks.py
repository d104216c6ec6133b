"""Wan's blocks on the engine, with the stock call signatures. ComfyUI keeps its forward loop.

The graphs run only what is known to be untouched. Each call looks, since patches come and go while a sampler runs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from comfy.ldm.wan import model as wan
from torch import Tensor

from ....wansprint.engine.block_check import OutOfLine
from ....wansprint.engine.builder import BlockKind
from ....wansprint.engine.output_layer import contexts_by_sample
from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.runner import HostAttention
from ....wansprint.kernels.quantize import QuantizedWeight
from ....wansprint.kernels.sdpa import LseKernel
from ....wansprint.util.switches import torch_defaults
from ....wansprint.util.torch_code import noting_replaced, replaced_in_torch
from ....wansprint.weights.formats import WeightFormat
from ..compat.changes import BlockPart, Change, CodeReader, Options, Snapshot, code_reader, in_options, in_torch
from . import self_check
from .attention import attend
from .linear import Linear, fetch, layer_weights
from .runtime import Runtime
from .self_check import Result
from .slowdowns import say_split, say_stock

# The submodules whose work the graphs do. A split block leaves cross-attention to its module.
IN_GRAPHS = ("norm1", "self_attn", "norm3", "cross_attn", "norm2", "ffn")
AN_OVERRIDE = "an attention override"
OUR_STATE = ("kind", "graph", "resident", "room")


@dataclass(frozen=True)
class Call:
    """A block's arguments."""

    x: Tensor
    e: Tensor
    freqs: Tensor
    context: Tensor
    image_tokens: int | None
    options: Options

    @property
    def settings(self) -> dict[str, Any]:
        """What ComfyUI passes by name to every kind of block."""
        return {"context_img_len": self.image_tokens, "transformer_options": self.options}

    @property
    def by_name(self) -> dict[str, Any]:
        """What it passes by name to `forward`."""
        return {"e": self.e, "freqs": self.freqs, "context": self.context, **self.settings}

    @property
    def by_timestep(self) -> Tensor:
        """`e` as [B, T, 6, C]."""
        return self.e if self.e.ndim == 4 else self.e[:, None]

    def shortened(self) -> "Call":
        """For the self-check."""
        tokens = self.x.shape[1]
        return self.at(torch.linspace(0, tokens - 1, min(tokens, self_check.TOKENS)).long())

    def at(self, tokens: Tensor) -> Any:
        """Those tokens of the first sample, in fp32."""
        e = self.e[:1].float()
        if e.ndim == 4:
            e = e[:, : max(count for count in (1, 2, 3, 4) if count <= e.shape[1] and len(tokens) % count == 0)]
        x, freqs = (t[:1, tokens].float() for t in (self.x, self.freqs))
        options = self_check.without_patches(self.options)
        return replace(self, x=x, e=e, freqs=freqs, context=self.context[:1].float(), options=options)


class Graphs(NamedTuple):
    """Runs the graphs, with `block`'s layers where they are the host's."""

    block: "Block"
    run: Callable[..., Tensor]
    dtype: torch.dtype
    parts: Collection[BlockPart]

    def __call__(
        self,
        call: Call,
        attention: Callable[[LseKernel, Tensor, Tensor, Tensor], Tensor] | None = None,
        after_cross_attention: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        block, dtype, options, context = self.block, self.dtype, call.options, call.context
        inputs = call.x.to(dtype), call.by_timestep.to(dtype), call.freqs.squeeze(2).float()
        if not (block.kind and block.kind.split):
            # Where `image_tokens` is None, both slices are the whole prompt. So they are in the stock block.
            parts = (context[:, call.image_tokens :], context[:, : call.image_tokens])
            contexts = (part.to(dtype) for part in (parts if block.has_image_layers else [context]))
            return self.run(*inputs, *contexts, host_attention=attention and HostAttention(attention))

        def cross_attention(x: Tensor, normed: Tensor) -> Tensor:
            own = block.runtime.without_swap(options)
            x = x + block.cross_attn(normed, context, context_img_len=call.image_tokens, transformer_options=own)
            return (after_cross_attention or partial(_attn2_patches, options))(x).to(dtype)

        def layer(h: Tensor) -> Tensor:
            return block.self_attn(h, call.freqs, transformer_options=options)

        attention = attention or partial(attend, block.runtime, block.index, block.num_heads, options)
        host = HostAttention(attention, cross_attention, layer if BlockPart.SELF_ATTENTION in self.parts else None)
        return self.run(*inputs, host_attention=host)


def _attn2_patches(options: Options, x: Tensor) -> Tensor:
    for patch in options.get("patches", {}).get("attn2_patch", ()):
        x = patch({"x": x, "transformer_options": options})
    return x


class Block(wan.WanAttentionBlock):
    stock: ClassVar[type] = wan.WanAttentionBlock
    methods: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Those whose work the graphs do, by submodule, where it is not `forward`."""
    needs_lse: ClassVar[bool] = False

    runtime: Runtime
    index: int
    linears: dict[str, Linear]
    members: dict[str, torch.nn.Module]
    """The submodules that the block was built with, as far as the graphs do their work."""
    snapshots: dict[str, Snapshot]
    """Of those, and under the empty name of the block."""
    kind: BlockKind | None = None
    """As it was loaded. None where the recipe leaves it to the stock code."""

    def attach(self, runtime: Runtime, index: int) -> None:
        members = {name: module for name, module in self.named_modules() if name.split(".")[0] in IN_GRAPHS}
        linears = {name: module for name, module in members.items() if isinstance(module, Linear)}
        self.runtime, self.index, self.members, self.linears = runtime, index, members, linears
        for layer in linears.values():
            layer.block = index
        # Whoever has replaced the block's own `forward` decides whether ours is called.
        self.snapshots = {name: Snapshot(module, OUR_STATE) for name, module in members.items()}
        self.snapshots[""] = Snapshot(self, (*OUR_STATE, *self.methods.get("", ()), "forward"))

    @property
    def has_image_layers(self) -> bool:
        return "cross_attn.k_img" in self.linears

    def is_quantized(self, recipe: Recipe) -> bool:
        return self.linears["self_attn.q"].weight_format(recipe).quantizes_input

    def layers_in_nvfp4(self, recipe: Recipe) -> frozenset[str]:
        layers = self.linears.items()
        return frozenset(name for name, layer in layers if layer.weight_format(recipe) is WeightFormat.NVFP4)

    def kind_for(self, recipe: Recipe, is_split: bool = False) -> BlockKind:
        return BlockKind(self.is_quantized(recipe), is_split, self.layers_in_nvfp4(recipe))

    def is_on_graphs(self, recipe: Recipe) -> bool:
        return recipe.replaces_blocks

    def changes(self, options: Options, read: CodeReader) -> Iterator[Change]:
        """All that needs the stock code, in the order in which it is best named."""
        runtime = self.runtime
        if override := runtime.foreign_override(options):
            yield Change(BlockPart.ATTENTION, AN_OVERRIDE, override)
        code = {"": read(self.stock, tuple(self.methods.get("", ["forward"])))}
        for path, module in self.members.items():
            parent, _, name = path.rpartition(".")
            if (present := self.members.get(parent, self)._modules.get(name)) is not module:
                yield Change(BlockPart.of(path), f"a patch on {path}", present)
            for patch in (*self.snapshots[path].patches(module), *runtime.assigned_in(module)):
                yield Change(BlockPart.of(path), f"a patch on {path}", patch)
            code[path] = read(type(module), tuple(self.methods.get(path, ["forward"])))
        for patch in (*self.snapshots[""].altered(self), *runtime.assigned_in(self)):
            yield Change(BlockPart.BLOCK, "a patch on the block", patch)
        yield from (Change(BlockPart.of(path), *found) for path, each in code.items() for found in each.replaced)
        yield from in_options(options, set().union(*(each.texts for each in code.values())))
        yield from in_torch()

    def why_stock(self, changes: Sequence[Change]) -> Change | None:
        """A block that was not loaded as a split one has no graphs for that."""
        is_split = self.kind is not None and self.kind.split
        return next((change for change in changes if change.part is BlockPart.BLOCK or not is_split), None)

    def forward(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
        **unknown: Any,
    ) -> Result:
        def stock(block: Block, call: Call) -> Tensor:
            return wan.WanAttentionBlock.forward(block, call.x, **call.by_name, **unknown)

        call = Call(x, e, freqs, context, context_img_len, {} if transformer_options is None else transformer_options)
        return self.run("forward", call, Graphs.__call__, stock, unknown)

    def run(
        self,
        way: str,
        call: Any,
        ours: Callable[[Graphs, Any], Result],
        stock: Callable[[Any, Any], Result],
        unknown: Mapping[str, Any],
        keeps_weights: bool = False,
    ) -> Result:
        """Each `way` of calling a class of block is checked once in a sampling."""
        runtime = self.runtime
        runtime.call.pause()
        if self.kind is None:
            with self._known_to_attention(call):
                return stock(self, call)
        changes = list(self.changes(call.options, code_reader(runtime.known_kernel)))
        changes += [
            Change(BlockPart.BLOCK, f"the unknown argument {name}") for name, v in unknown.items() if v is not None
        ]
        if self.has_image_layers and call.image_tokens == 0 and not self.kind.split:
            changes.append(Change(BlockPart.BLOCK, "the lack of a CLIP vision output"))
        parts = frozenset(change.part for change in changes)
        reason = self.why_stock(changes)
        if reason is None:
            if (key := (self.stock, way, self.kind, parts, replaced_in_torch())) not in runtime.verdicts:
                runtime.verdicts[key] = self._self_check(call.shortened(), ours, stock, parts)
            reason = runtime.verdicts[key]
        with self._known_to_attention(call):
            if reason:
                runtime.on_stock.add(self.index)
                say_stock(runtime, reason)
                return stock(self, call)
            say_split(runtime, changes)
            return ours(Graphs(self, partial(self._run_graphs, keeps_weights), runtime.dtype, parts), call)

    @contextmanager
    def _known_to_attention(self, call: Call) -> Iterator[None]:
        """Stock code hands attention only Q, K and V. Its guard also needs this block's output layer."""

        def output_weight() -> QuantizedWeight:
            return fetch([self.linears["self_attn.o"]], keep=True)[0]

        context = self.runtime.call.context(self.index)
        inputs = self.modulation, self.num_heads, call.x, call.by_timestep
        self.runtime.samples = contexts_by_sample(context, output_weight, *inputs)
        try:
            yield
        finally:
            self.runtime.samples = None

    def _run_graphs(self, keeps_weights: bool, *inputs: Tensor, **more: Any) -> Tensor:
        assert self.kind is not None
        engine, call, weights = self.runtime.engine, self.runtime.call, partial(self._weights, keeps_weights)
        if not call.is_kept(self.index):
            with suppress(OutOfLine):
                return engine.runners[self.kind].run(call, self.index, weights, *inputs, **more)
        return engine.run_in_16_bits(self.kind, call, self.index, weights, *inputs, **more)

    @torch_defaults()
    def _self_check(
        self, call: Call, ours: Callable[..., Result], stock: Callable[..., Result], parts: Collection[BlockPart]
    ) -> Change | None:
        assert self.kind is not None
        weights = self._weights(keep=True)
        left_out = ["cross_attn", "audio_cross_attn_wrapper"] * self.kind.split
        block = self_check.reference_block(
            self, weights, left_out + ["self_attn"] * (BlockPart.SELF_ATTENTION in parts)
        )
        graphs = Graphs(block, partial(self.runtime.engine.runners[self.kind].in_fp32(), weights), torch.float32, parts)
        exact = replace(call, options=self_check.with_exact_attention(call.options))
        with noting_replaced() as called:
            found = self_check.disagreement(call.x, partial(ours, graphs, call), partial(stock, block, exact))
        if called:  # both ways have called it, and compiled code would not
            return Change(BlockPart.BLOCK, f"a replacement of torch's {called[0].name}", called[0].function)
        return (
            Change(BlockPart.BLOCK, f"a patch that WanSprint cannot see, or this ComfyUI ({found}),") if found else None
        )

    def _weights(self, keep: bool) -> dict[str, Tensor]:
        """With `keep`, streamed weights stay for the block's next call."""
        is_split = self.kind is not None and self.kind.split
        layers = [name for name in self.linears if not (is_split and name.startswith("cross_attn"))]
        weights: dict[str, Tensor] = {"modulation": self.modulation}
        for path, module in self.members.items():
            names = ["bias"] if path in self.linears else module._parameters
            weights |= {f"{path}.{name}": t for name in names if (t := module._parameters.get(name)) is not None}
        return weights | layer_weights(layers, fetch([self.linears[name] for name in layers], keep), self.runtime)


class VaceBlock(wan.VaceWanAttentionBlock, Block):
    """The stock class adds its two projections around `super().forward`, which here is ours."""


class AudioBlock(Block, wan.WanAttentionBlockAudio):
    """HuMo's, which attends to audio after the prompt."""

    stock = wan.WanAttentionBlockAudio

    def changes(self, options: Options, read: CodeReader) -> Iterator[Change]:
        yield Change(BlockPart.CROSS_ATTENTION, "HuMo's attention to audio")
        yield from super().changes(options, read)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        audio: Tensor | None = None,
        transformer_options: Options | None = None,
        **unknown: Any,
    ) -> Result:
        def ours(graphs: Graphs, call: Call) -> Tensor:
            def with_audio(x: Tensor) -> Tensor:
                layer = graphs.block.audio_cross_attn_wrapper
                return x if audio is None else layer(x, audio, transformer_options=call.options)

            return graphs(call, after_cross_attention=with_audio)

        def stock(block: Block, call: Call) -> Tensor:
            return wan.WanAttentionBlockAudio.forward(block, call.x, audio=audio, **call.by_name, **unknown)

        call = Call(x, e, freqs, context, context_img_len, {} if transformer_options is None else transformer_options)
        return self.run("forward", call, ours, stock, unknown)
