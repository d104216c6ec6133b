"""What must come before what in a graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import fx

from ..node import computes, draws_random, mutates, part_of


@dataclass(frozen=True)
class Task:
    node: fx.Node
    needs: frozenset[fx.Node]
    """What it reads, and what it must follow for another reason. Never the graph's inputs."""
    part: str | None
    """None for a node that computes nothing. Plans leave those out."""


Flow = Mapping[fx.Node, Task]
"""In the graph's order."""
Parts = Mapping[str, frozenset[str]]
"""Each part and the parts that it needs, in an order that works."""


def flow_of(module: fx.GraphModule) -> Flow:
    """A node with a side effect stays between all earlier and all later ones. Random ones keep their order."""
    flow: dict[fx.Node, Task] = {}
    fence: list[fx.Node] = []
    since_fence: list[fx.Node] = []
    last_random: list[fx.Node] = []
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        needs = {*fence, *(source for source in node.all_input_nodes if source in flow)}
        if mutates(module, node) or (node.op != "get_attr" and not node.users):
            needs.update(since_fence)
            fence, since_fence = [node], []
        else:
            since_fence.append(node)
        if draws_random(module, node):
            needs.update(last_random)
            last_random = [node]
        flow[node] = Task(node, frozenset(needs), part_of(node) if computes(module, node) else None)
    return flow


def parts_of(flows: Iterable[Flow]) -> Parts:
    """Of graphs that run one after another."""
    parts: dict[str, frozenset[str]] = {}
    for flow in flows:
        earlier = frozenset(parts)
        behind: dict[fx.Node, frozenset[str]] = {}
        for node, task in flow.items():
            needs = frozenset().union(*(behind[source] for source in task.needs))
            behind[node] = needs if task.part is None else frozenset([task.part])
            if task.part is not None:
                parts[task.part] = (parts.get(task.part, earlier) | needs) - {task.part}
    return parts
