"""Wan's block as FX graphs, for the profiler and the executors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..model.export import EXPORT_SIZES, export, shape_at
from ..model.graphs import Weights
from ..model.parts import PART, naming
from ..model.signature import Graph, Signature

SELF_ATTENTION = "self-attention"


@functools.lru_cache(maxsize=16)
def traced(signature: Signature, device: torch.device) -> fx.GraphModule:
    """The eager code, call for call. It takes the weights and then the activations, and holds neither."""
    from torch._subclasses import FakeTensorMode

    with torch.inference_mode(False), torch.no_grad():
        with FakeTensorMode():
            examples = [
                torch.empty(shape_at(wanted, EXPORT_SIZES), dtype=wanted.dtype, device=device)
                for wanted in signature.inputs
            ]
        with naming():
            module = export(signature, examples).graph_module
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and not node.users:  # export's checks, which would fence the schedule
            module.graph.erase_node(node)
    module.recompile()
    return module


def single_node(name: str, function: Callable[..., Any], inputs: int) -> fx.GraphModule:
    """For work that is not traced: a compiled package, or self-attention with its guard."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__name__ = call.__qualname__ = name.replace("-", "_")
    graph = fx.Graph()
    node = graph.call_function(call, tuple(graph.placeholder(f"input_{place}") for place in range(inputs)))
    node.meta["custom"] = {PART: name}
    graph.output(node)
    return fx.GraphModule(torch.nn.Module(), graph)


def module_of(signature: Signature, package: Graph | None, device: torch.device) -> fx.GraphModule:
    """Called as `traced` is."""
    if package is None:
        return traced(signature, device)
    return single_node(signature.graph, functools.partial(signature.call_flat, package), len(signature.inputs))


@dataclass(frozen=True)
class Unflattened:
    """Makes a `Graph` of a runner."""

    signature: Signature
    run: Callable[..., Sequence[Tensor]]

    def __call__(self, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
        if self.signature.is_too_short(activations):
            return self.signature.eager(weights, *activations)
        return self.run(*self.signature.flatten(weights, activations))
