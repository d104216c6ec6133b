"""Stand-ins for Wan's stem and blocks, with the stock call signatures. ComfyUI keeps its forward loop."""

import logging
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.wan.model import WanAttentionBlock, WanT2VCrossAttention
from torch import Tensor

from ...wansprint.model.block import BlockProgram
from ...wansprint.model.graphs import BlockConfig
from ...wansprint.model.signature import Graph, Signature, block_signatures, stem_signature
from ...wansprint.quantize.fp8 import FP8, Matrix
from ...wansprint.quantize.plan import Form
from .linear import Linear, fetch
from .notes import Role
from .runtime import Runtime
from .toggle import foreign_override

# Patches that the stock block calls from inside.
INNER_PATCHES = ("attn1_patch", "attn2_patch")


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


class Block(WanAttentionBlock):
    runtime: Runtime
    linears: dict[str, Linear]
    members: dict[str, torch.nn.Module]
    """The submodules that the block was built with."""
    program: BlockProgram | None = None

    @classmethod
    def take_over(cls, block: torch.nn.Module, runtime: Runtime) -> None:
        block.__class__ = cls
        vars(block).update(
            runtime=runtime,
            linears={name: module for name, module in block.named_modules() if isinstance(module, Linear)},
            members={name: module for name, module in block.named_modules() if name},
        )

    def config(self) -> BlockConfig:
        return BlockConfig(self.num_heads, self.eps, fp8=self.self_attn.q.form(self.runtime.recipe) is Form.FP8)

    def signatures(self) -> tuple[Signature, Signature]:
        config, dtype = self.config(), self.runtime.dtype
        outlines = [
            Matrix(weight.to(FP8), weight[:, :1].float()) if config.fp8 else Matrix(weight.to(dtype))
            for weight in (layer.weight for layer in self.linears.values())
        ]
        return block_signatures(config, self._weights(outlines), dtype)

    def forward(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: dict[str, Any] | None = None,
    ) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        options = {} if transformer_options is None else transformer_options
        if self.program is not None:
            obstacle = next(self._obstacles(options), None)
            if obstacle is None:
                return self._run(self.program, x, e, freqs, context)
            text = f"Blocks run on stock code, uncompiled, where {obstacle} needs it."
            self.runtime.notes.say(Role.COMPILE, text, logging.WARNING)
        return super().forward(x, e, freqs, context, context_img_len, options)

    def _run(self, program: BlockProgram, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor) -> Tensor:
        dtype = self.runtime.dtype
        weights = self._weights(fetch(list(self.linears.values())))
        e = e if e.ndim == 4 else e[:, None]
        return program(weights, x.to(dtype), e.to(dtype), freqs.squeeze(2).float(), context.to(dtype))

    def _weights(self, matrices: Sequence[Matrix]) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = dict(self.named_parameters())
        for name, (values, scale) in zip(self.linears, matrices, strict=True):
            weights[f"{name}.weight"] = values
            if scale is not None:
                weights[f"{name}.scale"] = scale
        return weights

    def _obstacles(self, options: dict[str, Any]) -> Iterator[str]:
        """What would be ignored if the graphs ran."""
        yield from (name for name in INNER_PATCHES if options.get("patches", {}).get(name))
        if foreign_override(options):
            yield "an attention override"
        for name, module in self.named_modules():
            if name and (_is_intercepted(module) or module is not self.members.get(name)):
                yield f"a patch on {name}"


def why_stock(block: torch.nn.Module) -> str | None:
    """None for a block that the graphs compute."""
    if type(block) is not WanAttentionBlock:
        return type(block).__name__
    if type(block.cross_attn) is not WanT2VCrossAttention:
        return type(block.cross_attn).__name__
    return None if block.qk_norm and block.cross_attn_norm else "a block without norms"


def _is_intercepted(module: torch.nn.Module) -> bool:
    # ComfyUI undoes a patch of `forward` by storing the class's own method on the instance.
    patched = module.forward != MethodType(type(module).forward, module)
    return patched or bool(module._forward_hooks or module._forward_pre_hooks)
