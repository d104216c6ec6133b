"""One of a pipeline's transformers, and the change of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from diffusers import WanTransformer3DModel

from ..load.trip import Trip, make_trips
from ..lora.request import Fusion
from ..model.names import BLOCK, from_diffusers, to_diffusers
from ..programs import Programs
from .block import SprintBlock
from .runtime import Runtime
from .transformer import take_over, warn_of_lora_scale


def parameters_of(module: torch.nn.Module, prefix: str = "") -> dict[str, torch.nn.Parameter]:
    """Under Wan's own names."""
    return {from_diffusers(name): weight for name, weight in module.named_parameters(prefix)}


@dataclass(frozen=True)
class Expert:
    name: str
    model: WanTransformer3DModel
    fusion: Fusion
    device: torch.device
    """Where the trips are made."""
    move: bool
    """Whether their results stay there. Otherwise each goes to where its source was."""

    def change(self, programs: Programs | None, runtime: Runtime) -> Iterator[float]:
        """Gives the share that is done. With `programs`, each stock block is replaced and freed before the next."""
        for index in range(len(self.model.blocks)):
            if programs:
                self.model.blocks[index] = self._stand_in(index, programs, runtime)
            else:
                self._fuse(parameters_of(self.model.blocks[index], f"blocks.{index}"))
            yield (index + 1) / len(self.model.blocks)
        self._fuse({name: weight for name, weight in parameters_of(self.model).items() if not BLOCK.match(name)})
        if self.fusion.loras:
            self.model.register_forward_pre_hook(warn_of_lora_scale, with_kwargs=True)
        if programs:
            runtime.programs[programs.device] = programs
            take_over(self.model, runtime)

    def _fuse(self, weights: dict[str, torch.nn.Parameter]) -> None:
        """Into the stock layers. Their old tensors are not written to, since another model may share them."""
        trips = [self._trip(name, weight) for name, weight in weights.items() if name in self.fusion.deltas]
        for trip, result in zip(trips, make_trips(trips, self.device), strict=True):
            path, _, name = to_diffusers(trip.name).rpartition(".")
            values = result.values if self.move else result.values.to(trip.source.device)
            setattr(self.model.get_submodule(path), name, torch.nn.Parameter(values, weights[trip.name].requires_grad))

    def _stand_in(self, index: int, programs: Programs, runtime: Runtime) -> SprintBlock:
        weights = parameters_of(self.model.blocks[index], f"blocks.{index}")
        bundle = programs.bundle(index, {name: self._trip(name, weight) for name, weight in weights.items()})
        home = self.device if self.move else next(iter(weights.values())).device
        return SprintBlock(runtime, programs.kind(index), bundle.to(home))

    def _trip(self, name: str, weight: torch.nn.Parameter) -> Trip:
        return Trip(name, weight.detach(), weight.dtype, deltas=self.fusion.deltas.get(name, ()))
