"""Wan's block as FX graphs, for the profiler and the executors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..attention.exact import Attention
from ..model.export import EXPORT_SIZES, export, shape_at
from ..model.graphs import Weights
from ..model.parts import PART, naming
from ..model.signature import TOKENS, BlockSignatures, Graph, Signature
from .node import traced_value
from .program import Program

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
    names = [weight.name for weight in signature.weights]

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        return package(dict(zip(names, tensors, strict=False)), *tensors[len(names) :])

    return single_node(signature.graph, call, len(signature.inputs))


@dataclass(frozen=True)
class Unflattened:
    """Makes a `Graph` of a runner."""

    signature: Signature
    run: Callable[..., Sequence[Tensor]]

    def __call__(self, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
        return self.run(*(weights[wanted.name] for wanted in self.signature.weights), *activations)


def block_programs(
    signatures: BlockSignatures, weights: Weights, attention: Attention, sizes: Mapping[str, int]
) -> list[Program]:
    """`before`, self-attention and `after`, with these weights. `sizes` has every axis but the tokens."""
    before, after = (_program(signature, weights, sizes) for signature in (signatures.before, signatures.after))
    config = signatures.before.config
    assert config is not None
    module = single_node(SELF_ATTENTION, lambda q, k, v: attention(q, k, v, config.heads), 3)
    *inputs, node, _ = module.graph.nodes
    q, k, v = map(traced_value, before.module.graph.output_node().all_input_nodes)
    with q.fake_mode:
        for target, value in zip((*inputs, node), (q, k, v, torch.empty_like(q)), strict=True):
            target.meta["val"] = value
    node.meta["flops"] = lambda q, k, _: 4 * len(q) * k.numel()
    return [before, Program(module, {}, before.sizes, before.tokens), after]


def _program(signature: Signature, weights: Weights, sizes: Mapping[str, int]) -> Program:
    device, sizes = weights["modulation"].device, {**sizes, TOKENS.name: 2}
    activations = [torch.randn(shape_at(wanted, sizes)).to(device, wanted.dtype) for wanted in signature.activations]
    arguments = [*(weights[wanted.name] for wanted in signature.weights), *activations]
    return Program.of(traced(signature, device), arguments, [(len(signature.weights), 0)])
