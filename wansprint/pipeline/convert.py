"""Converts a pipeline's weights in place: each transformer's, and the text encoder's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from torch import Tensor

from ..engine.builder import Engine
from ..engine.ulysses import Ranks
from ..lora.request import Fusion
from ..quant.format import Plain, Weight
from ..quant.int8 import Int8WeightOnly
from ..quant.sources import format_in_file
from ..quant.spec import WeightSpec
from ..wan.names import BLOCK, to_diffusers
from ..weights.convert import convert_all
from ..weights.plan import WeightPlan
from ..weights.source import Patches, TensorInfo, plain_info
from ..weights.store import WeightStore
from .source import ModelWeights, SourceFiles, parameters_of
from .target import block_paths
from .transformer import SprintBlock, SprintVaceBlock, TransformerState, attach_hooks, has_room

ENCODER_FORMAT = Int8WeightOnly()


@dataclass(frozen=True)
class Expert:
    """One of a pipeline's transformers, and what is to be done to its weights."""

    name: str
    model: WanTransformer3DModel
    fusion: Fusion
    files: SourceFiles
    scaled: frozenset[str]
    """The weights whose scales diffusers' loader has dropped. With any, all weights are read from the files."""
    device: torch.device
    """Where the weights are converted."""
    move: bool
    """Whether they stay there as far as they fit. Otherwise each goes to where its source was."""

    def store(self, engine: Engine | None) -> WeightStore:
        """Makes the store that will own its weights, and refuses a file that cannot be read. It changes nothing."""
        with self._reading():
            in_file = {name: format_in_file(self.files.spec(name), self.device) for name in self.scaled}
        tensors = {name: plain_info(weight) for name, weight in parameters_of(self.model).items()}
        if engine is None:  # the stock blocks stay
            return WeightStore(self.files, WeightPlan(tensors, None, self.model.dtype), self.device)
        for path in block_paths(self.model):
            for own, shape in engine.config.block_shapes.items():
                name = f"{path}.{own}"
                tensors[name] = TensorInfo(shape, in_file.get(name, Plain(engine.dtype)), len(shape) == 2)
        return WeightStore(self.files, WeightPlan(tensors, engine.recipe.quantization, engine.dtype), self.device)

    def change(self, store: WeightStore, engine: Engine | None, ranks: Ranks | None, spare: int) -> Iterator[float]:
        """Converts the weights, and yields the share that is done. Each stock block is freed before the next.

        `spare` is the number of bytes on the device that the pipeline's other parts will take.
        """
        source = self.files if self.scaled else ModelWeights(self.model)
        first = WeightStore(source, store.plan, self.device, Patches(self.fusion.deltas))
        state = engine and TransformerState(engine, store, ranks)
        paths = block_paths(self.model)
        with self._reading():
            for index, path in enumerate(paths):
                if state:
                    self.model.set_submodule(path, self._replacement(index, path, first, state, spare))
                else:
                    self._rewrite(first, parameters_of(self.model.get_submodule(path), path))
                yield (index + 1) / len(paths)
            # These come last, since the blocks' centres need some of them as they were.
            self._rewrite(first, {n: weight for n, weight in parameters_of(self.model).items() if not BLOCK.match(n)})
        if state:
            attach_hooks(self.model, state)

    def _reading(self) -> AbstractContextManager[None]:
        return self.files.opened() if self.scaled else nullcontext()

    def _rewrite(self, store: WeightStore, weights: dict[str, torch.nn.Parameter]) -> None:
        """Gives stock layers their new values. It leaves the old tensors, which another model may share."""
        names = [name for name in weights if name in self.fusion.deltas or name in self.scaled]
        for name, result in zip(names, convert_all(list(map(store.conversion, names)), self.device), strict=True):
            path, _, own = to_diffusers(name).rpartition(".")
            values = result.values if self.move else result.values.to(weights[name].device)
            setattr(self.model.get_submodule(path), own, torch.nn.Parameter(values, weights[name].requires_grad))

    def _replacement(
        self, index: int, path: str, store: WeightStore, state: TransformerState, spare: int
    ) -> torch.nn.Module:
        stock = self.model.get_submodule(path)
        weights = parameters_of(stock, path)
        own = state.engine.config.block_shapes
        self._rewrite(store, {name: each for name, each in weights.items() if name.removeprefix(f"{path}.") not in own})
        flat = store.pack(f"{path}.", own)
        if not self.move:
            flat = flat.to(weights[f"{path}.ffn.0.weight"].device)
        elif not has_room(self.device, spare):
            flat = flat.cpu()
        block = SprintBlock(state, index, flat)
        return SprintVaceBlock(block, stock) if path.startswith("vace") else block


class Int8Linear(torch.nn.Module):
    """One of the text encoder's layers. Its weight is expanded for each matmul."""

    def __init__(self, layer: torch.nn.Linear, weight: Weight, device: torch.device, in_fp32: bool) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(weight.values.to(device), requires_grad=False)
        self.bias = layer.bias
        # The scales are held as integers, so that a cast of the model does not round them.
        self.scale_bits = torch.nn.Parameter(weight.parts["scale"].to(device).view(torch.int32), requires_grad=False)
        self.in_fp32 = in_fp32

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.in_fp32 else x.dtype
        weight = ENCODER_FORMAT.expand({"weight": self.weight, "scale": self.scale_bits.view(torch.float32)}, dtype)
        return F.linear(x.to(dtype), weight, None if self.bias is None else self.bias.to(dtype))


def quantize_layers(encoder: torch.nn.Module, device: torch.device, move: bool) -> Iterator[float]:
    """Quantizes the linear layers one by one, and yields the share that is done. With `move` they stay there."""
    names = [name for name, module in encoder.named_modules() if type(module) is torch.nn.Linear]
    for done, name in enumerate(names, 1):
        layer = encoder.get_submodule(name)
        assert isinstance(layer, torch.nn.Linear)
        [weight] = convert_all([(WeightSpec(name, layer.weight.detach()), ENCODER_FORMAT)], device)
        # In an fp16 model transformers keeps one layer of each block in fp32, since its result would overflow.
        in_fp32 = layer.weight.dtype == torch.float32 != encoder.dtype
        encoder.set_submodule(name, Int8Linear(layer, weight, device if move else layer.weight.device, in_fp32))
        yield done / len(names)
