"""Wan's patch embedding and blocks on the engine, with the stock call signatures. ComfyUI keeps its forward loop."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import MethodType
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.wan import model as wan
from torch import Tensor

from ....wansprint.compile.spec import Graph, GraphSpec
from ....wansprint.engine.builder import BlockKind, build
from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.reporter import Level, Topic
from ....wansprint.engine.runner import HostAttention
from ....wansprint.engine.specs import patch_embed_spec
from ....wansprint.util.codes import Code
from ..compat.xformers import foreign_override
from ..ui import status
from .linear import Linear, fetch, layer_weights
from .runtime import ComfyHost, MetaModel, Runtime

Options = dict[str, Any]

# Patches that the stock block calls from inside.
INNER_PATCHES = ("attn1_patch", "attn2_patch")
# The submodules whose work the graphs do. A split block leaves cross-attention to its module.
IN_GRAPHS = ("norm1", "self_attn", "norm3", "cross_attn", "norm2", "ffn")
CROSS_ATTENTIONS = (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention)

# What every Wan has beside its blocks. It is too small to be worth a graph, or a word.
USUAL_PARTS = {
    "blocks",
    "vace_blocks",
    "patch_embedding",
    "text_embedding",
    "time_embedding",
    "time_projection",
    "head",
}


class PatchEmbed(comfy.ops.manual_cast.Conv3d):
    graph: Graph | None = None

    def spec(self) -> GraphSpec:
        return patch_embed_spec(self.out_channels, self.in_channels, self.weight.dtype)

    def forward(self, video: Tensor) -> Tensor:
        if self.graph is None:
            return super().forward(video)
        # The model has padded odd sizes already. Of any other input, the convolution would drop the odd edge.
        video = video[..., : video.shape[-2] // 2 * 2, : video.shape[-1] // 2 * 2]
        [tokens] = self.graph({"weight": self.weight, "bias": self.bias}, video.to(self.weight.dtype))
        return tokens.permute(0, 4, 1, 2, 3)


class Block(wan.WanAttentionBlock):
    runtime: Runtime
    index: int
    linears: dict[str, Linear]
    members: dict[str, torch.nn.Module]
    """The submodules that the block was built with, as far as the graphs do their work."""
    kind: BlockKind | None = None
    """As it was loaded. None where the recipe leaves it to the stock code."""

    def is_quantized(self, recipe: Recipe) -> bool:
        return self.linears["self_attn.q"].weight_format(recipe).quantizes_input

    def why_split(self, options: Options) -> str | None:
        """What needs the stock code of either attention."""
        reasons = [name for name in INNER_PATCHES if options.get("patches", {}).get(name)]
        reasons += ["an attention override"] if foreign_override(options) else []
        return next(iter(reasons), None) or next(self._patched(cross_attention=True), None)

    def why_stock(self) -> str | None:
        """What needs the whole stock block."""
        return next(self._patched(cross_attention=False), None)

    def forward(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
    ) -> Tensor:
        options = {} if transformer_options is None else transformer_options

        def patched(x: Tensor) -> Tensor:
            for patch in options.get("patches", {}).get("attn2_patch", ()):
                x = patch({"x": x, "transformer_options": options})
            return x

        result = self._on_graphs(x, e, freqs, context, context_img_len, options, patched)
        return super().forward(x, e, freqs, context, context_img_len, options) if result is None else result

    def _on_graphs(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        image_tokens: int | None,
        options: Options,
        after_cross_attention: Callable[[Tensor], Tensor],
    ) -> Tensor | None:
        """None where the stock code has to run."""
        runtime, dtype = self.runtime, self.runtime.dtype
        runtime.call.pause()
        if self.kind is None:
            return None
        has_image = "cross_attn.k_img" in self.linears
        reason = self.why_stock()
        if not self.kind.split:
            lacks_image = "the lack of a CLIP vision output" if has_image and image_tokens == 0 else None
            reason = reason or self.why_split(options) or lacks_image
        if reason:
            text = f"Blocks run on stock code, uncompiled, where {reason} needs it."
            runtime.reporter.warn(Topic.COMPILE, Code.STOCK_BLOCKS, text)
            return None

        layers = [name for name in self.linears if not (self.kind.split and name.startswith("cross_attn"))]
        inputs = x.to(dtype), (e if e.ndim == 4 else e[:, None]).to(dtype), freqs.squeeze(2).float()
        run = partial(runtime.engine.runners[self.kind].run, runtime.call, self.index, partial(self._weights, layers))
        if not self.kind.split:
            # Where `image_tokens` is None, both slices are the whole prompt. So they are in the stock block.
            contexts = (context[:, image_tokens:], context[:, :image_tokens]) if has_image else (context,)
            return run(*inputs, *(part.to(dtype) for part in contexts))

        def cross_attention(x: Tensor, normed: Tensor) -> Tensor:
            y = self.cross_attn(normed, context, context_img_len=image_tokens, transformer_options=options)
            return after_cross_attention(x + y).to(dtype)

        return run(*inputs, host_attention=HostAttention(partial(self.self_attn.attend, options), cross_attention))

    def _weights(self, layers: Sequence[str]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {"modulation": self.modulation}
        for path, module in self.members.items():
            weights |= {f"{path}.{name}": tensor for name, tensor in module._parameters.items() if tensor is not None}
        return weights | layer_weights(layers, fetch([self.linears[name] for name in layers]), self.runtime)

    def _patched(self, cross_attention: bool) -> Iterator[str]:
        for part in IN_GRAPHS:
            if (part == "cross_attn") == cross_attention:
                for name, module in getattr(self, part).named_modules(prefix=part):
                    if is_intercepted(module) or module is not self.members.get(name):
                        yield f"a patch on {name}"


class VaceBlock(wan.VaceWanAttentionBlock, Block):
    """The stock class adds its two projections around `super().forward`, which here is ours."""


class AudioBlock(Block, wan.WanAttentionBlockAudio):
    """HuMo's, which attends to audio after the prompt."""

    def why_split(self, options: Options) -> str:
        return "HuMo's attention to audio"

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        audio: Tensor | None = None,
        transformer_options: Options | None = None,
    ) -> Tensor:
        options = {} if transformer_options is None else transformer_options

        def with_audio(x: Tensor) -> Tensor:
            return x if audio is None else self.audio_cross_attn_wrapper(x, audio, transformer_options=options)

        result = self._on_graphs(x, e, freqs, context, context_img_len, options, with_audio)
        stock = wan.WanAttentionBlockAudio.forward
        return stock(self, x, e, freqs, context, context_img_len, audio, options) if result is None else result


REPLACEMENTS = {
    wan.WanAttentionBlock: Block,
    wan.VaceWanAttentionBlock: VaceBlock,
    wan.WanAttentionBlockAudio: AudioBlock,
}


def why_no_graph(block: torch.nn.Module) -> str | None:
    """For a stock block."""
    if type(block) not in REPLACEMENTS:
        return type(block).__name__
    if type(block.cross_attn) not in CROSS_ATTENTIONS:
        return type(block.cross_attn).__name__
    return None if block.qk_norm and block.cross_attn_norm else "a block without norms"


def why_no_graph_in(meta_model: MetaModel) -> str | None:
    """None if any of its blocks is ours."""
    blocks = meta_model.diffusion_model.blocks
    return None if any(isinstance(block, Block) for block in blocks) else why_no_graph(blocks[0])


def attach_block(block: torch.nn.Module, runtime: Runtime, index: int) -> None:
    """Turns a stock block into ours, if there is one for its class."""
    if why_no_graph(block) is None:
        block.__class__ = REPLACEMENTS[type(block)]
        members = {name: module for name, module in block.named_modules() if name.split(".")[0] in IN_GRAPHS}
        linears = {name: module for name, module in members.items() if isinstance(module, Linear)}
        vars(block).update(runtime=runtime, index=index, members=members, linears=linears)


def is_intercepted(module: torch.nn.Module) -> bool:
    # ComfyUI undoes a patch of `forward` by storing the class's own method on the instance.
    patched = module.forward != MethodType(type(module).forward, module)
    return patched or bool(module._forward_hooks or module._forward_pre_hooks)


def build_engine(meta_model: MetaModel, options: Options) -> None:
    """`options` are the MODEL's. A patch that is added only while sampling gets stock code."""
    runtime, recipe = meta_model.runtime, meta_model.runtime.recipe
    blocks = [block for block in meta_model.blocks if isinstance(block, Block)]
    embeds = [module for module in meta_model.diffusion_model.children() if isinstance(module, PatchEmbed)]
    for module in (*embeds, *meta_model.linears):
        module.graph = None
    for block in blocks:
        is_split = recipe.replaces_blocks and block.why_split(options) is not None
        block.kind = BlockKind(block.is_quantized(recipe), is_split) if recipe.replaces_blocks else None
    for text, level in _on_stock_code(meta_model, options) if recipe.replaces_blocks else ():
        runtime.reporter.say(Topic.COMPILE, text, level)
    engine = runtime.engine = build(
        recipe,
        meta_model.config,
        runtime.device,
        runtime.dtype,
        reporter=runtime.reporter,
        host=ComfyHost(runtime.toggle),
        stats=runtime.stats,
        kinds=[block.kind for block in blocks if block.kind is not None],
        small_dtype=meta_model.blocks[0].modulation.dtype,
        more_graphs=[embed.spec() for embed in embeds],
    )
    if not engine.runners:
        return
    if recipe.compilation is None:
        runtime.reporter.say(Topic.COMPILE, "WanSprint Compile makes it faster.")
    if runtime.toggle:
        text = "In WanSprint's blocks the toggle covers self-attention. Their cross-attention is on SDPA."
        status.say(runtime.toggle.node, text)
    for embed in embeds:
        embed.graph = engine.compiled.graphs[embed.spec()]
    for block in blocks if engine.compiled.backend else ():
        assert block.kind is not None
        for name, layer in block.linears.items():
            if name.startswith("cross_attn"):
                layer.graph = engine.runners[block.kind].graphs.get("matmul")


def _on_stock_code(meta_model: MetaModel, options: Options) -> Iterator[tuple[str, Level]]:
    """What the graphs leave out, and how loudly to say it."""
    others = Counter(why_no_graph(block) for block in meta_model.blocks if not isinstance(block, Block))
    for reason, count in others.items():
        yield f"{count} blocks run on stock code, uncompiled: WanSprint has no graph for {reason}.", Code.STOCK_BLOCKS
    blocks = [block for block in meta_model.blocks if isinstance(block, Block)]
    if count := sum(map(is_intercepted, blocks)):
        yield (
            f"Another node has patched {count} whole blocks. What its code does itself is uncompiled.",
            Code.STOCK_BLOCKS,
        )
    for reason, count in Counter(block.why_split(options) for block in blocks if not block.why_stock()).items():
        if reason:
            yield f"In {count} blocks, attention runs on stock code for {reason}. The rest runs on ours.", logging.INFO
    parts = [name for name, part in meta_model.diffusion_model.named_children() if any(True for _ in part.parameters())]
    if own := [name for name in parts if name not in USUAL_PARTS]:
        yield f"This model's own parts run on stock code, unquantized: {', '.join(own)}.", logging.INFO
