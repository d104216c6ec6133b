"""The shell's linear layer."""

from collections.abc import Sequence

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ...wansprint.model.block import chunk_tokens, in_chunks
from ...wansprint.quantize.fp8 import FP8, Matrix, linear, quantize_rows
from ...wansprint.quantize.plan import Form, form_of
from ...wansprint.recipe import Recipe
from .runtime import Runtime


class Linear(torch.nn.Module):
    """`weight` stays on meta, so that LoRA loaders see the usual key and shape. The real one is `resident`."""

    runtime: Runtime
    name: str
    source_is_fp8: bool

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

    def form(self, recipe: Recipe) -> Form:
        return form_of(self.name, self.source_is_fp8, recipe.quantization)

    def size(self, recipe: Recipe, dtype: torch.dtype) -> int:
        if self.form(recipe) is Form.PLAIN:
            return self.weight.numel() * dtype.itemsize
        return self.weight.numel() + 4 * self.out_features

    @property
    def wanted(self) -> tuple[str, torch.dtype]:
        return f"{self.name}.weight", self.runtime.dtype if self.form(self.runtime.recipe) is Form.PLAIN else FP8

    def forward(self, x: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        [weight] = fetch([self])
        if weight.scale is None:
            return linear(Matrix(x), Matrix(weight.dense(x.dtype)), self.bias)
        rows = x.reshape(-1, self.in_features)
        [y] = in_chunks(
            len(rows),
            chunk_tokens(x.device, compiled=False),
            lambda part: [linear(quantize_rows(rows[part]), weight, self.bias).to(x.dtype)],
        )
        return y.view(*x.shape[:-1], self.out_features)


class Operations(comfy.ops.manual_cast):
    Linear = Linear


def fetch(layers: Sequence[Linear]) -> list[Matrix]:
    """The weights as a product takes them. Those that did not fit on the device make their trip again."""
    runtime = layers[0].runtime
    absent = [layer.wanted for layer in layers if layer.resident is None]
    brought = iter(list(runtime.bring(absent)) if absent else ())
    weights = (layer.resident or next(brought) for layer in layers)
    return [
        Matrix(weight.dense(runtime.dtype)) if layer.form(runtime.recipe) is Form.FP8_STORED else weight
        for layer, weight in zip(layers, weights, strict=True)
    ]
