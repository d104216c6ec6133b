"""The nodes that are worth a timing, under names for people, with those that do the same work grouped."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from ..node import computes, map_nested, operation, part_of, traced_value
from ..program import SYMBOLIC, Program
from .stopwatch import counted

WORDS = {
    "linear": "product",
    "matmul": "product",
    "_scaled_mm": "FP8 product",
    "_int_mm": "INT8 product",
    "int8_linear": "INT8 product",
    "convrot_linear": "INT8 product",
    "nvfp4_linear": "NVFP4 product",
    "int8_tokens": "rotate and round",
    "scaled_dot_product_attention": "attention",
    "to": "cast",
    "_to_copy": "cast",
    "addcmul": "multiply and add",
    "mul": "multiply",
    "div": "divide",
    "amax": "row maximum",
    "index_select": "gather",
    "layer_norm": "layer norm",
    "rms_norm": "RMS norm",
    "gelu": "GELU",
    "linalg_vector_norm": "row maximum",
    "clamp_min": "clamp",
}


@dataclass
class Operation:
    """The first of the nodes that do the same thing to the same shapes. It is timed for them all."""

    program: Program
    node: fx.Node
    name: str
    shapes: str
    members: list[dict[str, str]] = field(default_factory=list)

    def work(self, call: Callable[[], Any], values: Mapping[fx.Node, Any]) -> dict[str, int]:
        """Runs it once. torch cannot see into a kernel of our own, so such a node brings `flops` and `own_bytes`."""
        module, node = self.program.module, self.node
        parameters = list(module.get_submodule(str(node.target)).parameters()) if node.op == "call_module" else []
        formula = node.meta.get("flops")
        flops, moved = counted(call, [values, parameters], formula and formula(*values.values()))
        return {"flops": flops, "bytes": moved + node.meta.get("own_bytes", 0)}

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "op": operation(self.program.module, self.node), "nodes": self.members}


def operations_of(programs: Sequence[Program]) -> list[Operation]:
    found: dict[tuple[object, str], Operation] = {}
    taken: Counter[str] = Counter()
    for program in programs:
        for node in program.module.graph.nodes:
            if computes(program.module, node):
                name = _name(program, node)
                taken[name] += 1
                name += f" {taken[name]}" * (taken[name] > 1)
                shapes = _shapes(program, node)
                same = found.setdefault((_target(program, node), shapes), Operation(program, node, name, shapes))
                same.members.append({"name": name, "part": part_of(node)})
    return list(found.values())


def _name(program: Program, node: fx.Node) -> str:
    place, op = part_of(node), operation(program.module, node)
    if place == node.name:
        layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        place = layers[-1].removeprefix("L['self'].") if layers else place
    return place if op == place.replace("-", "_") else f"{place}: {WORDS.get(op, op)}"


def _target(program: Program, node: fx.Node) -> object:
    if node.op != "call_module":
        return node.target
    layer = program.module.get_submodule(str(node.target))
    if not type(layer).__module__.startswith("torch.nn"):
        return layer  # only torch's own layers print all their settings
    return repr((layer, layer.training, [(tensor.shape, tensor.dtype) for tensor in layer.parameters()]))


def _shapes(program: Program, node: fx.Node) -> str:
    """Graphs have their own symbols, so sizes are compared at two token counts."""

    def described(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return map_nested(traced_value(value), described)
        if isinstance(value, Tensor):
            return [described(n) for n in (*value.shape, *value.stride())], value.dtype, value.device
        symbolic = isinstance(value, SYMBOLIC) and value.node.expr.free_symbols <= program.sizes.keys()
        return [program.resolve(value, tokens) for tokens in (1009, 4001)] if symbolic else value

    return repr(map_nested((node.args, node.kwargs, node), described))
