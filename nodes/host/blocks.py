"""Stand-ins for Wan's stem and blocks, with the stock call signatures. ComfyUI keeps its forward loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import comfy.ops
import torch
from comfy.ldm.wan import model as wan
from torch import Tensor

from ...wansprint.attention.exact import Attention, attend
from ...wansprint.attention.probe import Site
from ...wansprint.model.block import BlockProgram, OpenProgram, in_groups
from ...wansprint.model.footprint import Footprint, Split
from ...wansprint.model.graphs import BlockConfig
from ...wansprint.model.signature import BlockSignatures, Graph, Signature, block_signatures, stem_signature
from ...wansprint.quantize.fp8 import Matrix
from ...wansprint.recipe import Recipe
from .linear import Linear, fetch, layer_weights
from .notes import Role
from .pacing import run_split
from .runtime import Runtime, Shell
from .toggle import foreign_override

Options = dict[str, Any]

# Patches that the stock block calls from inside.
INNER_PATCHES = ("attn1_patch", "attn2_patch")
# The submodules whose work the graphs do. An open program leaves cross-attention to its module.
IN_GRAPHS = ("norm1", "self_attn", "norm3", "cross_attn", "norm2", "ffn")
CROSS_ATTENTIONS = (wan.WanT2VCrossAttention, wan.WanI2VCrossAttention)


class Stem(comfy.ops.manual_cast.Conv3d):
    graph: Graph | None = None

    def signature(self) -> Signature:
        return stem_signature({"weight": self.weight, "bias": self.bias})

    def forward(self, video: Tensor) -> Tensor:
        if self.graph is None:
            return super().forward(video)
        # The model has padded odd sizes already. Of any other input, the convolution would drop the odd edge.
        video = video[..., : video.shape[-2] // 2 * 2, : video.shape[-1] // 2 * 2]
        [tokens] = self.graph({"weight": self.weight, "bias": self.bias}, video.to(self.weight.dtype))
        return tokens.permute(0, 4, 1, 2, 3)


class Block(wan.WanAttentionBlock):
    runtime: Runtime
    linears: dict[str, Linear]
    members: dict[str, torch.nn.Module]
    """The submodules that the block was built with, as far as the graphs do their work."""
    program: BlockProgram | None = None
    open_program: OpenProgram | None = None
    self_attention: Attention = staticmethod(attend)
    compiled = False

    def config(self, recipe: Recipe) -> BlockConfig:
        return BlockConfig(self.num_heads, self.eps, self.linears["self_attn.q"].kernel_name(recipe))

    def footprint(self, runtime: Runtime, compiled: bool) -> Footprint:
        codes = self.config(runtime.recipe).codes
        return Footprint(self.dim, self.ffn_dim, self.num_heads, runtime.dtype, codes, compiled)

    def signatures(self) -> BlockSignatures:
        config, dtype = self.config(self.runtime.recipe), self.runtime.dtype
        outlines = [
            Matrix(weight.to(config.codes), weight[:, :1].float()) if config.codes else Matrix(weight.to(dtype))
            for weight in (layer.weight for layer in self.linears.values())
        ]
        return block_signatures(config, self._weights(list(self.linears), outlines), dtype)

    def why_open(self, options: Options) -> str | None:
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
        self.runtime.pace()
        if self.program is None and self.open_program is None:
            return None
        dtype, why_open, why_stock = self.runtime.dtype, self.why_open(options), self.why_stock()
        has_image = "cross_attn.k_img" in self.linears
        if has_image and image_tokens == 0:
            why_open = why_open or "the lack of a CLIP vision output"
        inputs = x.to(dtype), (e if e.ndim == 4 else e[:, None]).to(dtype), freqs.squeeze(2).float()
        if self.program and not (why_open or why_stock):
            # Where `image_tokens` is None, both slices are the whole prompt. So they are in the stock block.
            contexts = (context[:, image_tokens:], context[:, :image_tokens]) if has_image else (context,)
            return self._run_whole(self.program, *inputs, *(part.to(dtype) for part in contexts))
        if self.open_program is None or why_stock:
            text = f"Blocks run on stock code, uncompiled, where {why_stock or why_open} needs it."
            self.runtime.notes.say(Role.COMPILE, text, logging.WARNING)
            return None

        def cross_attention(x: Tensor, normed: Tensor) -> Tensor:
            y = self.cross_attn(normed, context, context_img_len=image_tokens, transformer_options=options)
            return after_cross_attention(x + y).to(dtype)

        return self._run_open(self.open_program, options, cross_attention, *inputs)

    def _run_whole(self, program: BlockProgram, *inputs: Tensor) -> Tensor:
        def run(split: Split) -> Tensor:
            paced = replace(program, chunk=split.chunk, group=split.group, pause=self.runtime.pace)
            return paced(self._fetch(list(self.linears)), *inputs)

        return self._run_split(program.chunk, inputs[0], run)

    def _run_open(
        self,
        program: OpenProgram,
        options: Options,
        cross_attention: Callable[[Tensor, Tensor], Tensor],
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
    ) -> Tensor:
        def run(split: Split) -> Tensor:
            weights = self._fetch([name for name in self.linears if not name.startswith("cross_attn")])
            chosen = partial(in_groups, self.self_attention, split.group, self.runtime.pace)
            paced = replace(program, chunk=split.chunk, pause=self.runtime.pace)
            return paced(weights, x, e, freqs, partial(self.self_attn.attend, chosen, options), cross_attention)

        return self._run_split(program.chunk, x, run)

    def _run_split(self, chunk: int, x: Tensor, run: Callable[[Split], Tensor]) -> Tensor:
        runtime = self.runtime
        dtype = self.config(runtime.recipe).attention_dtype(runtime.dtype)
        site = Site(runtime.device, dtype, self.dim // self.num_heads)
        return run_split(runtime, self.footprint(runtime, self.compiled), site, chunk, x, run)

    def _fetch(self, names: Sequence[str]) -> dict[str, Tensor]:
        return self._weights(names, fetch([self.linears[name] for name in names]))

    def _weights(self, names: Sequence[str], matrices: Sequence[Matrix]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {"modulation": self.modulation}
        for path, module in self.members.items():
            weights |= {f"{path}.{name}": tensor for name, tensor in module._parameters.items() if tensor is not None}
        return weights | layer_weights(names, matrices, self.runtime)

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

    def why_open(self, options: Options) -> str:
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


STAND_INS = {
    wan.WanAttentionBlock: Block,
    wan.VaceWanAttentionBlock: VaceBlock,
    wan.WanAttentionBlockAudio: AudioBlock,
}


def why_no_graph(block: torch.nn.Module) -> str | None:
    """For a stock block."""
    if type(block) not in STAND_INS:
        return type(block).__name__
    if type(block.cross_attn) not in CROSS_ATTENTIONS:
        return type(block.cross_attn).__name__
    return None if block.qk_norm and block.cross_attn_norm else "a block without norms"


def why_no_graph_in(shell: Shell) -> str | None:
    """None if any of its blocks has a stand-in."""
    blocks = shell.diffusion_model.blocks
    return None if any(isinstance(block, Block) for block in blocks) else why_no_graph(blocks[0])


def take_over(block: torch.nn.Module, runtime: Runtime) -> None:
    """Turns a stock block into its stand-in, if it has one."""
    if why_no_graph(block) is None:
        block.__class__ = STAND_INS[type(block)]
        members = {name: module for name, module in block.named_modules() if name.split(".")[0] in IN_GRAPHS}
        linears = {name: module for name, module in members.items() if isinstance(module, Linear)}
        vars(block).update(runtime=runtime, members=members, linears=linears)


def is_intercepted(module: torch.nn.Module) -> bool:
    # ComfyUI undoes a patch of `forward` by storing the class's own method on the instance.
    patched = module.forward != MethodType(type(module).forward, module)
    return patched or bool(module._forward_hooks or module._forward_pre_hooks)
