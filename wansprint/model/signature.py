"""What a graph takes, as data. A signature names a compiled package, and checks each call to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import WanSprintError
from . import graphs
from .graphs import BlockConfig, Weights

Graph = Callable[..., Sequence[Tensor]]
"""Called as `graph(weights, *activations)`."""

SHARED_WEIGHTS = ("modulation", "rotation")
GRAPH_WEIGHTS = {
    "before": ("self_attn.q.", "self_attn.k.", "self_attn.v.", "self_attn.norm_"),
    "after": ("self_attn.o.", "norm3.", "cross_attn.", "ffn."),
    "middle": ("self_attn.o.", "norm3."),
    "feed": ("ffn.",),
}


class Axis(NamedTuple):
    """A dynamic size: a multiple of `step`, up to `most`."""

    name: str
    most: int
    step: int = 1


BATCH = Axis("batch", 4096)
FRAMES = Axis("frames", 4096)
HEIGHT = Axis("height", 2048, step=2)
WIDTH = Axis("width", 2048, step=2)
# Takes 1280×720×81 in one piece, and keeps the 14B model's widest activation within 32-bit indexing.
TOKENS = Axis("tokens", 81_920)
TIMESTEPS = Axis("timesteps", 4096)
PROMPT = Axis("prompt", 65_536)
IMAGE = Axis("image", 65_536)


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int | Axis, ...]


@dataclass(frozen=True)
class Signature:
    graph: str
    """A function of `graphs`."""
    config: BlockConfig | None
    weights: tuple[Input, ...]
    activations: tuple[Input, ...]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.weights + self.activations

    @property
    def dynamic_sizes(self) -> list[tuple[int, int]]:
        """For each Axis, the first input that has it, and its place there."""
        places = ((axis, (i, j)) for i, wanted in enumerate(self.inputs) for j, axis in enumerate(wanted.shape))
        return sorted({axis: place for axis, place in reversed(list(places)) if isinstance(axis, Axis)}.values())

    def eager(self, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
        return getattr(graphs, self.graph)(self.config, weights, *activations)

    def is_too_short(self, activations: Sequence[Tensor]) -> bool:
        """For its kernel. Only the eager code can pad a handful of tokens."""
        kernel = self.config and self.config.kernel
        inputs = zip(self.activations, activations, strict=True)
        return bool(kernel and any(len(t) < kernel.least_rows for wanted, t in inputs if len(wanted.shape) == 2))

    def flatten(self, weights: Weights, activations: Sequence[Tensor]) -> list[Tensor]:
        """In the order of `inputs`, as an exported graph takes them."""
        return [*(weights[wanted.name] for wanted in self.weights), *activations]

    def call_flat(self, graph: Graph, *tensors: Tensor) -> Sequence[Tensor]:
        names = [weight.name for weight in self.weights]
        return graph(dict(zip(names, tensors, strict=False)), *tensors[len(names) :])

    def check(self, tensors: Sequence[Tensor]) -> None:
        sizes: dict[Axis, int] = {}
        for wanted, tensor in zip(self.inputs, tensors, strict=True):
            where = f"{wanted.name} of the graph '{self.graph}'"
            if tensor.dtype != wanted.dtype or tensor.ndim != len(wanted.shape):
                raise WanSprintError(
                    f"{where} needs {len(wanted.shape)} axes of {wanted.dtype}, not {tensor.ndim} of {tensor.dtype}."
                )
            for axis, size in zip(wanted.shape, tensor.shape, strict=True):
                if isinstance(axis, Axis) and (not 0 < size <= axis.most or size % axis.step):
                    raise WanSprintError(
                        f"{where} has {axis.name} {size}. The limit is {axis.most}, in steps of {axis.step}."
                    )
                expected = sizes.setdefault(axis, size) if isinstance(axis, Axis) else axis
                if size != expected:
                    raise WanSprintError(f"{where} is {list(tensor.shape)}, with {size} in place of {expected}.")


def stem_signature(weights: Weights) -> Signature:
    weight = weights["weight"]
    video = Input("video", weight.dtype, (BATCH, weight.shape[1], FRAMES, HEIGHT, WIDTH))
    return Signature("stem", None, _described(weights), (video,))


class BlockSignatures(NamedTuple):
    before: Signature
    after: Signature
    middle: Signature
    feed: Signature
    product: Signature
    """For the block's square layers."""


def block_signatures(config: BlockConfig, weights: Weights, dtype: torch.dtype) -> BlockSignatures:
    """For a block whose weights have these shapes and dtypes. They may be on meta."""
    width = weights["modulation"].shape[-1]
    x = Input("x", dtype, (TOKENS, width))
    attended = Input("attended", config.attention_dtype(dtype), (TOKENS, width))
    e = Input("e", dtype, (TIMESTEPS, 6, width))
    rows = Input("rows", torch.int32, (TOKENS,))
    freqs = Input("freqs", torch.float32, (TOKENS, width // config.heads // 2, 2, 2))
    contexts = [Input("context", dtype, (PROMPT, width))]
    if "cross_attn.k_img.weight" in weights:
        contexts.append(Input("image", dtype, (IMAGE, width)))

    def signature(graph: str, *activations: Input) -> Signature:
        used = {name: t for name, t in weights.items() if name.startswith((*SHARED_WEIGHTS, *GRAPH_WEIGHTS[graph]))}
        return Signature(graph, config, _described(used), activations)

    square = {name.replace("self_attn.o.", "layer."): t for name, t in weights.items() if "self_attn.o." in name}
    square |= {"rotation": weights["rotation"]} if "rotation" in weights else {}
    return BlockSignatures(
        signature("before", x, e, rows, freqs),
        signature("after", x, attended, e, rows, *contexts),
        signature("middle", x, attended, e, rows),
        signature("feed", x, e, rows),
        Signature("product", config, _described(square), (x,)),
    )


def _described(weights: Weights) -> tuple[Input, ...]:
    return tuple(Input(name, weights[name].dtype, tuple(weights[name].shape)) for name in sorted(weights))
