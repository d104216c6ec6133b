"""The shell's linear layer."""

from collections.abc import Iterable, Sequence
from functools import partial

import comfy.model_management
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor

from ...wansprint.load.budget import Hold, Option
from ...wansprint.load.trip import SCALED
from ...wansprint.model.block import chunk_tokens, in_chunks
from ...wansprint.model.graphs import BlockConfig, product
from ...wansprint.model.signature import Graph
from ...wansprint.model.weights import with_rotation
from ...wansprint.quantize.fp8 import Matrix
from ...wansprint.quantize.plan import Form, form_of
from ...wansprint.recipe import Recipe
from .runtime import Runtime


class Linear(torch.nn.Module):
    """`weight` stays on meta, so that LoRA loaders see the usual key and shape. The real one is `resident`."""

    runtime: Runtime
    name: str
    in_file: Form
    file_size: int
    graph: Graph | None = None
    """The compiled product, where a patch's code calls this layer."""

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
        self.resident: Matrix | None = None

    def attach(self, runtime: Runtime, name: str) -> None:
        self.runtime, self.name = runtime, name
        self.in_file, self.file_size = runtime.source.form(name)

    def form(self, recipe: Recipe) -> Form:
        return form_of(self.name, self.in_file, recipe.quantization)

    def kernel_name(self, recipe: Recipe) -> str | None:
        return recipe.quantization.kernel if recipe.quantization and self.form(recipe).multiplies_codes else None

    def options(self, recipe: Recipe, dtype: torch.dtype) -> list[Option]:
        """The ways to hold this layer on the device, the fastest last."""
        form, packed = self.form(recipe), Option(Hold.PACKED, self.file_size)
        if form is Form.PACKED:
            return [packed]
        dtype = form.dtype(dtype)
        ready = Option(Hold.READY, self.weight.numel() * dtype.itemsize + 4 * self.out_features * (dtype in SCALED))
        return [packed, ready] if self.in_file is Form.PACKED and packed.size < ready.size else [ready]

    @property
    def held(self) -> Option:
        if self.resident is not None:
            return Option(Hold.READY, self.resident.nbytes)
        return Option(Hold.PACKED, self.file_size) if self.key in self.runtime.packed else Option(Hold.NOTHING, 0)

    def operand(self, weight: Matrix, runtime: Runtime) -> Matrix:
        """The result of its trip, as a product takes it."""
        return weight if self.form(runtime.recipe).multiplies_codes else Matrix(weight.dense(runtime.dtype))

    def drop(self) -> None:
        self.resident = None
        self.runtime.packed.pop(self.key, None)

    @property
    def key(self) -> str:
        return f"{self.name}.weight"

    @property
    def wanted(self) -> tuple[str, torch.dtype]:
        return self.key, self.form(self.runtime.recipe).dtype(self.runtime.dtype)

    def forward(self, x: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        [weight] = fetch([self])
        if weight.scale is None:
            return F.linear(x, weight.dense(x.dtype), None if self.bias is None else self.bias.to(x.dtype))
        rows, graph = x.reshape(-1, self.in_features), self.graph if x.dtype == self.runtime.dtype else None
        weights = layer_weights(["layer"], [weight], self.runtime)
        weights |= {} if self.bias is None else {"layer.bias": self.bias}
        multiply = graph or partial(product, BlockConfig(1, 0.0, self.kernel_name(self.runtime.recipe)))
        chunk = chunk_tokens(x.device, compiled=graph is not None)
        [y] = in_chunks(len(rows), chunk, lambda part: multiply(weights, rows[part]))
        return y.view(*x.shape[:-1], self.out_features)


class Operations(comfy.ops.manual_cast):
    Linear = Linear


def fetch(layers: Sequence[Linear]) -> list[Matrix]:
    """Weights of one block, as a product takes them. Those that are not ready on the device are streamed."""
    runtime = layers[0].runtime
    absent = [layer.wanted for layer in layers if layer.resident is None]
    brought = iter(runtime.conveyor.take(absent, runtime.trip) if absent else ())
    return [layer.operand(layer.resident or next(brought), runtime) for layer in layers]


def layer_weights(names: Iterable[str], matrices: Iterable[Matrix], runtime: Runtime) -> dict[str, Tensor]:
    """Linear layers' codes and scales, under the names that the graphs read."""
    weights = {}
    for name, (values, scale) in zip(names, matrices, strict=True):
        weights[f"{name}.weight"] = values
        if scale is not None:
            weights[f"{name}.scale"] = scale
    return with_rotation(weights, runtime.device, runtime.dtype)
