"""A meta model's own layers: the linear layer, a text encoder's table of tokens, and Wan's two embeddings."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import comfy.model_management
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor

from ....wansprint.compile.spec import Graph, GraphSpec
from ....wansprint.engine.block import BlockConfig, matmul
from ....wansprint.engine.runner import chunk_tokens, in_chunks
from ....wansprint.engine.specs import patch_embed_spec
from ....wansprint.quant.format import Plain, Weight
from ....wansprint.quant.quantization import Quantization
from ....wansprint.util.torch_code import replaced_in_torch
from ....wansprint.weights.convert import convert_all
from ..compat.changes import ClassCode, Snapshot
from .branch import Branch
from .lazy_weight import assigned_in

STOCK_CONVOLUTION = comfy.ops.manual_cast.Conv3d


class Linear(torch.nn.Module):
    """A layer that multiplies with the store's weight. Its own is lazy, and shows other nodes the usual values."""

    comfy_force_forward = True
    """This keeps ComfyUI from multiplying with `weight` itself, which would convert it in each call."""

    branch: Branch
    name: str
    block: int | None = None
    """The number of our block that the layer is in."""
    graph: Graph | None = None
    """The compiled matmul, for when a patch's code calls this layer."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = torch.nn.Parameter(torch.empty(out_features, in_features, device="meta", dtype=dtype), False)
        self.bias = torch.nn.Parameter(torch.empty(out_features, device="meta", dtype=dtype), False) if bias else None
        self.weight_function: list[Callable[[Tensor], Tensor]] = []
        self.bias_function: list[Callable[[Tensor], Tensor]] = []

    def attach(self, branch: Branch, name: str) -> None:
        self.branch = branch
        self.name = name

    @property
    def key(self) -> str:
        return f"{self.name}.weight"

    def fetch(self, keep: bool = False) -> Weight:
        return self.branch.store.fetch([self.key], keep, unquantized=self.branch.call.is_kept(self.block))[0]

    def forward(self, x: Tensor) -> Tensor:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if self.weight_function or self.bias_function or assigned_in(self, self.branch):
            return self._as_assigned(x)
        weight = self.fetch()
        if not weight.format.kernels:
            return F.linear(x, weight.values.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))
        plan = self.branch.store.plan
        assert isinstance(plan.quantization, Quantization)
        weights = self.branch.store.for_graphs([("layer.weight", weight)])
        weights |= {} if self.bias is None else {"layer.bias": self.bias}
        graph = self.graph if x.dtype == plan.dtype else None
        multiply = graph or partial(matmul, BlockConfig(1, 0.0, plan.quantization.kernel_of(self.name)))
        rows = x.reshape(-1, self.in_features)
        chunk = chunk_tokens(x.device, compiled=graph is not None)
        [y] = in_chunks(len(rows), chunk, lambda part: multiply(weights, rows[part]))
        return y.view(*x.shape[:-1], self.out_features)

    def _as_assigned(self, x: Tensor) -> Tensor:
        """Multiplies with what another node has put on this layer while sampling."""

        def patched(tensor: Tensor, functions: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
            return reduce(lambda value, function: function(value), functions, tensor.to(x, copy=True))

        bias = None if self.bias is None else patched(self.bias, self.bias_function)
        return F.linear(x, patched(self.weight, self.weight_function), bias)


class TokenEmbedding(torch.nn.Embedding):
    """A table that stays in its file. UMT5's takes 2 GiB, of which a prompt needs a few hundred rows."""

    branch: Branch
    key: str

    def attach(self, branch: Branch, name: str) -> None:
        self.branch = branch
        self.key = f"{name}.weight"

    def forward(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return self.branch.store.rows(self.key, input).to(out_dtype or self.weight.dtype)


class Operations(comfy.ops.manual_cast):
    Linear = Linear


class PatchEmbed(STOCK_CONVOLUTION):  # type: ignore[misc, valid-type]
    """Wan's patch embedding, which runs as a compiled matmul unless another node has changed it."""

    graph: Graph | None = None
    compiled_for: GraphSpec
    snapshot: Snapshot

    def attach(self) -> None:
        self.compiled_for = self._spec()
        self.snapshot = Snapshot(self, ("graph", "forward"))

    def forward(self, video: Tensor) -> Tensor:
        if self.graph is None or self._is_changed():
            return super().forward(video)
        # The model has padded odd sizes already. Of any other input, the convolution would drop the odd edge.
        video = video[..., : video.shape[-2] // 2 * 2, : video.shape[-1] // 2 * 2]
        [tokens] = self.graph({"weight": self.weight, "bias": self.bias}, video.to(self.weight.dtype))
        return tokens.permute(0, 4, 1, 2, 3)

    def _spec(self) -> GraphSpec:
        return patch_embed_spec(len(self.weight), self.weight.shape[1], self.weight.dtype)

    def _is_changed(self) -> bool:
        """Looks for patches, and for a control LoRA's further channels. Stock code costs nothing on this layer."""
        patches = [*self.snapshot.altered(self), *ClassCode.of(None, STOCK_CONVOLUTION, ["forward"]).replaced]
        patches += [each for each in replaced_in_torch() if "conv" in each.name]
        return bool(patches or self.weight_function or self.bias_function) or self._spec() != self.compiled_for


class PromptEmbedding(torch.nn.Sequential):
    """Wan's text embedding. Other nodes call it before any sampler has loaded it, as KJNodes' Wan NAG does.

    Outside a step it uses the file's weights, as a freshly loaded stock model does, whichever branch is loaded.
    """

    branch: Branch
    in_step = False

    @classmethod
    def attach(cls, net: torch.nn.Module, branch: Branch) -> None:
        embedding = net.get_submodule("text_embedding")
        embedding.__class__ = cls
        vars(embedding).update(branch=branch)
        net.register_forward_pre_hook(lambda *_: vars(embedding).update(in_step=True))
        net.register_forward_hook(lambda *_: vars(embedding).update(in_step=False), always_call=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.in_step:
            return super().forward(x)
        store = self.branch.store
        for layer in self:
            if isinstance(layer, Linear):
                jobs = [(store.source.spec(f"{layer.name}.{name}"), Plain(x.dtype)) for name in ("weight", "bias")]
                weight, bias = convert_all(jobs, x.device, store.pinned)
                x = F.linear(x, weight.values, bias.values)
            else:
                x = layer(x)
        return x
