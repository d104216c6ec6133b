"""Converts a pipeline's weights in place: each transformer's, and the text encoder's."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor

from ..kernels.quantize import QuantizedWeight
from ..lora.request import Fusion
from ..wan.names import BLOCK, from_diffusers, to_diffusers
from ..weights.convert import WeightSpec, convert_all
from .target import block_paths
from .transformer import SprintBlock, SprintVaceBlock, TransformerState, attach_hooks


def parameters_of(module: torch.nn.Module, prefix: str = "") -> dict[str, torch.nn.Parameter]:
    """Under Wan's own names."""
    return {from_diffusers(name): weight for name, weight in module.named_parameters(prefix)}


@dataclass(frozen=True)
class Expert:
    name: str
    model: WanTransformer3DModel
    fusion: Fusion
    device: torch.device
    """Where the weights are converted."""
    move: bool
    """Whether they stay there. Otherwise each goes to where its source was."""

    def change(self, state: TransformerState | None) -> Iterator[float]:
        """Gives the share that is done. With `state`, each stock block is replaced and freed before the next."""
        paths = block_paths(self.model)
        for index, path in enumerate(paths):
            if state:
                self.model.set_submodule(path, self._replacement(index, path, state))
            else:
                self._fuse(parameters_of(self.model.get_submodule(path), path))
            yield (index + 1) / len(paths)
        self._fuse({name: weight for name, weight in parameters_of(self.model).items() if not BLOCK.match(name)})
        if state:
            attach_hooks(self.model, state)

    def _fuse(self, weights: dict[str, torch.nn.Parameter]) -> None:
        """Into the stock layers. Their old tensors are not written to, since another model may share them."""
        specs = [self._spec(name, weight) for name, weight in weights.items() if name in self.fusion.deltas]
        for spec, result in zip(specs, convert_all(specs, self.device), strict=True):
            path, _, name = to_diffusers(spec.name).rpartition(".")
            values = result.qdata if self.move else result.qdata.to(spec.source.device)
            setattr(self.model.get_submodule(path), name, torch.nn.Parameter(values, weights[spec.name].requires_grad))

    def _replacement(self, index: int, path: str, state: TransformerState) -> torch.nn.Module:
        stock = self.model.get_submodule(path)
        weights = parameters_of(stock, path)
        own = {f"{path}.{name}" for name in state.engine.config.block_shapes}
        self._fuse({name: weight for name, weight in weights.items() if name not in own})
        outside = parameters_of(self.model.condition_embedder, "condition_embedder")
        specs = {name: self._spec(name, weight) for name, weight in (weights | outside).items()}
        flat = state.flat_weights[state.engine.kind(index)].pack(f"{path}.", specs, self.device)
        block = SprintBlock(
            state, index, path, flat.to(self.device if self.move else weights[f"{path}.ffn.0.weight"].device)
        )
        return SprintVaceBlock(block, stock) if path.startswith("vace") else block

    def _spec(self, name: str, weight: torch.nn.Parameter) -> WeightSpec:
        return WeightSpec(name, weight.detach(), weight.dtype, deltas=self.fusion.deltas.get(name, ()))


class Int8Linear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, weight: QuantizedWeight, in_fp32: bool) -> None:
        super().__init__()
        assert weight.scale is not None
        self.weight, self.bias = torch.nn.Parameter(weight.qdata, requires_grad=False), layer.bias
        # As integers, so that a cast of the model does not round them.
        self.scale_bits = torch.nn.Parameter(weight.scale.view(torch.int32), requires_grad=False)
        self.in_fp32 = in_fp32

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.in_fp32 else x.dtype
        weight = QuantizedWeight(self.weight, self.scale_bits.view(torch.float32)).dense(dtype)
        return F.linear(x.to(dtype), weight, None if self.bias is None else self.bias.to(dtype))


def quantize_layers(encoder: torch.nn.Module, device: torch.device, move: bool) -> Iterator[float]:
    """One by one, and gives the share that is done. With `move`, they stay on the device."""
    names = [name for name, module in encoder.named_modules() if type(module) is torch.nn.Linear]
    for done, name in enumerate(names, 1):
        layer = encoder.get_submodule(name)
        assert isinstance(layer, torch.nn.Linear)
        [(qdata, scale, *_)] = convert_all([WeightSpec(name, layer.weight.detach(), torch.int8)], device)
        assert scale is not None
        home = device if move else layer.weight.device
        # In an fp16 model transformers keeps one layer of each block in fp32, since its result would overflow.
        in_fp32 = layer.weight.dtype == torch.float32 != encoder.dtype
        encoder.set_submodule(name, Int8Linear(layer, QuantizedWeight(qdata.to(home), scale.to(home)), in_fp32))
        yield done / len(names)
