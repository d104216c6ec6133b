"""The meta model's linear layer."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

import comfy.model_management
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor

from ....wansprint.compile.spec import Graph
from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.runner import chunk_tokens, in_chunks
from ....wansprint.kernels.quantize import QuantizedWeight, empty_weight, named_parts
from ....wansprint.wan.block import BlockConfig, matmul, with_rotation
from ....wansprint.weights.centres import UNCENTRED
from ....wansprint.weights.convert import in_place_of
from ....wansprint.weights.formats import WeightFormat, format_of
from ....wansprint.weights.streaming import Residency, ResidencyOption
from .runtime import Runtime


class Linear(torch.nn.Module):
    """`weight` is lazy, so that other nodes see the usual key, shape and values. The graphs take `resident`."""

    comfy_force_forward = True
    """Keeps ComfyUI from multiplying with `weight` itself, which would convert it in each call."""

    runtime: Runtime
    name: str
    in_file: WeightFormat
    file_size: int
    block: int | None = None
    """Its index, if the layer is in one of our blocks."""
    graph: Graph | None = None
    """The compiled matmul, where a patch's code calls this layer."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, device="meta", dtype=dtype), False)
        self.bias = torch.nn.Parameter(torch.empty(out_features, device="meta", dtype=dtype), False) if bias else None
        self.resident: QuantizedWeight | None = None
        self.room: QuantizedWeight | None = None
        """The memory of a weight that is streamed in at its first use, and then stays."""
        self._options: dict[object, list[ResidencyOption]] = {}
        self.weight_function: list[Callable[[Tensor], Tensor]] = []
        self.bias_function: list[Callable[[Tensor], Tensor]] = []

    def attach(self, runtime: Runtime, name: str) -> None:
        self.runtime, self.name = runtime, name
        self.in_file, self.file_size = runtime.source.weight_format(name)

    def weight_format(self, recipe: Recipe) -> WeightFormat:
        return format_of(self.name, self.in_file, recipe.quantization)

    def kernel_name(self, recipe: Recipe) -> str | None:
        return (
            recipe.quantization.kernel if recipe.quantization and self.weight_format(recipe).quantizes_input else None
        )

    def options(self, recipe: Recipe, dtype: torch.dtype) -> list[ResidencyOption]:
        """The ways to hold this layer on the device, the fastest last. ComfyUI asks for a model's size many times."""
        if (key := (recipe.quantization, dtype)) not in self._options:
            self._options[key] = self._find_options(recipe, dtype)
        return self._options[key]

    def _find_options(self, recipe: Recipe, dtype: torch.dtype) -> list[ResidencyOption]:
        weight_format, packed = self.weight_format(recipe), ResidencyOption(Residency.PACKED, self.file_size)
        if weight_format is WeightFormat.PACKED:
            return [packed]
        is_rotated = weight_format is WeightFormat.INT8
        is_8_bit = weight_format in (WeightFormat.FP8, WeightFormat.INT8)
        is_centred = is_8_bit and not self.name.endswith(UNCENTRED)
        like = empty_weight(self.weight.shape, weight_format.dtype(dtype), "meta", is_rotated, is_centred, is_8_bit)
        ready = ResidencyOption(Residency.READY, like.nbytes)
        return [packed, ready] if self.in_file is WeightFormat.PACKED and packed.size < ready.size else [ready]

    @property
    def held(self) -> ResidencyOption:
        if weight := self.resident or self.room:
            return ResidencyOption(Residency.READY, weight.nbytes)
        return (
            ResidencyOption(Residency.PACKED, self.file_size)
            if self.key in self.runtime.packed
            else ResidencyOption(Residency.NOTHING, 0)
        )

    def operand(self, weight: QuantizedWeight, runtime: Runtime) -> QuantizedWeight:
        """The converted weight, as a matmul takes it."""
        return (
            weight
            if self.weight_format(runtime.recipe).quantizes_input
            else QuantizedWeight(weight.dense(runtime.dtype))
        )

    @property
    def can_wait(self) -> bool:
        """A sampler's first step brings each block in while the one before it computes."""
        runtime = self.runtime
        return runtime.loads_for_sampler and runtime.recipe.execution is None and "blocks." in self.name

    def arrive(self, weight: QuantizedWeight) -> QuantizedWeight:
        if self.room is None:
            return weight
        self.resident, self.room = in_place_of(self.room, weight), None
        self.runtime.arrived.add(self.key)
        return self.resident

    def drop(self) -> None:
        self.resident = self.room = None
        self.runtime.packed.pop(self.key, None)

    @property
    def key(self) -> str:
        return f"{self.name}.weight"

    @property
    def wanted(self) -> tuple[str, torch.dtype]:
        return self.key, self.weight_format(self.runtime.recipe).dtype(self.runtime.dtype)

    def forward(self, x: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if self.weight_function or self.bias_function or any(True for _ in self.runtime.assigned_in(self)):
            return self._as_assigned(x)
        [weight] = fetch([self])
        if weight.scale is None:
            return F.linear(x, weight.dense(x.dtype), None if self.bias is None else self.bias.to(x.dtype))
        rows, graph = x.reshape(-1, self.in_features), self.graph if x.dtype == self.runtime.dtype else None
        weights = layer_weights(["layer"], [weight], self.runtime)
        weights |= {} if self.bias is None else {"layer.bias": self.bias}
        multiply = graph or partial(matmul, BlockConfig(1, 0.0, self.kernel_name(self.runtime.recipe)))
        chunk = chunk_tokens(x.device, compiled=graph is not None)
        [y] = in_chunks(len(rows), chunk, lambda part: multiply(weights, rows[part]))
        return y.view(*x.shape[:-1], self.out_features)

    def _as_assigned(self, x: Tensor) -> Tensor:
        """With what another node has put on this layer while sampling."""

        def patched(tensor: Tensor, functions: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
            return reduce(lambda value, function: function(value), functions, tensor.to(x, copy=True))

        bias = None if self.bias is None else patched(self.bias, self.bias_function)
        return F.linear(x, patched(self.weight, self.weight_function), bias)


class Operations(comfy.ops.manual_cast):
    Linear = Linear


def fetch(layers: Sequence[Linear], keep: bool = False) -> list[QuantizedWeight]:
    """Weights of one block, as a matmul takes them. Those that are not ready on the device are streamed."""
    runtime = layers[0].runtime
    if runtime.call.is_kept(layers[0].block):
        return list(runtime.convert((layer.key, runtime.dtype) for layer in layers))
    absent = [layer.wanted for layer in layers if layer.resident is None]
    converted = iter(runtime.prefetcher.take(absent, runtime.spec, keep) if absent else ())
    return [layer.operand(layer.resident or layer.arrive(next(converted)), runtime) for layer in layers]


def layer_weights(names: Iterable[str], quantized: Iterable[QuantizedWeight], runtime: Runtime) -> dict[str, Tensor]:
    """Gives the parts of linear layers' weights, under the names that the graphs read."""
    weights: dict[str, Tensor] = {}
    for name, weight in zip(names, quantized, strict=True):
        weights |= named_parts(name, weight)
    return with_rotation(weights, runtime.device, runtime.dtype)
