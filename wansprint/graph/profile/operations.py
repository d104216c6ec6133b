"""Finds the nodes that are worth timing, gives them readable names, and groups those that do the same work."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from ..node import computes, map_nested, operation, part_of, traced_value
from ..program import SYMBOLIC, Program
from .stopwatch import count_work

OP_LABELS = {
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
    """A group of nodes that apply the same function to the same shapes. The first is timed for them all."""

    program: Program
    node: fx.Node
    name: str
    shapes: str
    members: list[dict[str, str]] = field(default_factory=list)

    def work(self, call: Callable[[], Any], values: Mapping[fx.Node, Any]) -> dict[str, int]:
        """Runs the node once to count its FLOPs and bytes. A kernel that torch cannot see has them in `node.meta`."""
        layer = self.program.module.get_submodule(str(self.node.target)) if self.node.op == "call_module" else None
        parameters = [] if layer is None else list(layer.parameters())
        formula = self.node.meta.get("flops")
        flops, moved = count_work(call, [values, parameters], formula(*values.values()) if formula else None)
        return {"flops": flops, "bytes": moved + self.node.meta.get("own_bytes", 0)}

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "op": operation(self.program.module, self.node), "nodes": self.members}


def operations_of(programs: Sequence[Program]) -> list[Operation]:
    found: dict[tuple[object, str], Operation] = {}
    taken: Counter[str] = Counter()
    for program in programs:
        for node in program.module.graph.nodes:
            if computes(program.module, node):
                name = _numbered(_name(program, node), taken)
                shapes = _shapes(program, node)
                same = found.setdefault((_target(program, node), shapes), Operation(program, node, name, shapes))
                same.members.append({"name": name, "part": part_of(node)})
    for group in found.values():
        parts = {member["part"] for member in group.members}
        if len(parts) > 1:  # The first member's name would give one part the time of them all.
            op = operation(group.program.module, group.node)
            group.name = f"{_numbered(OP_LABELS.get(op, op), taken)}, in {len(parts)} parts"
    return list(found.values())


def _numbered(name: str, taken: Counter[str]) -> str:
    """Counts a name as taken, and adds its number from the second time on."""
    taken[name] += 1
    return name if taken[name] == 1 else f"{name} {taken[name]}"


def _name(program: Program, node: fx.Node) -> str:
    owner = part_of(node)
    op = operation(program.module, node)
    if owner == node.name:
        layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        owner = layers[-1].removeprefix("L['self'].") if layers else owner
    return owner if op == owner.replace("-", "_") else f"{owner}: {OP_LABELS.get(op, op)}"


def _target(program: Program, node: fx.Node) -> object:
    if node.op != "call_module":
        return node.target
    layer = program.module.get_submodule(str(node.target))
    if not type(layer).__module__.startswith("torch.nn"):
        return layer  # Only torch's own layers print all their settings.
    return repr((layer, layer.training, [(tensor.shape, tensor.dtype) for tensor in layer.parameters()]))


def _shapes(program: Program, node: fx.Node) -> str:
    """Describes a node's inputs and result as text, at two token counts, since each graph has its own symbols."""

    def described(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return map_nested(traced_value(value), described)
        if isinstance(value, Tensor):
            return [described(n) for n in (*value.shape, *value.stride())], value.dtype, value.device
        symbolic = isinstance(value, SYMBOLIC) and value.node.expr.free_symbols <= program.sizes.keys()
        return [program.resolve(value, tokens) for tokens in (1009, 4001)] if symbolic else value

    return repr(map_nested((node.args, node.kwargs, node), described))
