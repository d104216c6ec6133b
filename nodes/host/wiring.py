"""An index of a prompt's wires, which answers a question for all nodes in one pass."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from .model.origin import MODEL_SUFFIXES
from .prompt import Prompt, in_order, links_into, output_types, texts_in, title_of

Output = tuple[str, int]
Marks = Mapping[str, int]
"""For some nodes, a set of flags as the bits of a number."""


class Wiring:
    def __init__(self, prompt: Any) -> None:
        """`prompt` is what a client sent. It is refused unless it is a workflow in API format."""
        self.order = in_order(prompt)
        self.prompt: Prompt = prompt
        self.types = {node: output_types(entry.get("class_type")) for node, entry in prompt.items()}
        self.inputs = {
            node: {name: (source, slot) for name, (source, slot) in links_into(prompt, node).items()} for node in prompt
        }
        self.takers: defaultdict[Output, set[str]] = defaultdict(set)
        self._files: dict[str, tuple[int, str]] = {}
        """The nearest name of a model file at or before a node, and how many wires away it is."""
        for node in self.order:
            sources = self.inputs[node].values()
            for output in sources:
                self.takers[output].add(node)
            files = [(0, text) for text in texts_in(prompt[node]["inputs"]) if text.lower().endswith(MODEL_SUFFIXES)]
            files += [(found[0] + 1, found[1]) for source, _ in sources if (found := self._files.get(source))]
            if files:
                self._files[node] = min(files, key=lambda file: file[0])

    def kind(self, node: str) -> str:
        return str(self.prompt[node].get("class_type"))

    def name(self, node: str) -> str:
        return f"{title_of(self.prompt[node])} #{node}"

    def type_of(self, output: Output) -> str:
        return dict(enumerate(self.types[output[0]])).get(output[1], "*")

    def file_of(self, loader: str) -> str:
        """Gives the name of a loader's file, which may come by a wire, or else its title."""
        return self._files[loader][1] if loader in self._files else title_of(self.prompt[loader])

    def from_before(self, marks: Marks, wires: Collection[str] | None = None) -> Marks:
        """Gives each node its own marks and those of all that lead to it, over wires of these types or of any."""
        found = defaultdict(int, marks)
        for node in self.order:
            for source in self._sources(node, wires):
                found[node] |= found[source]
        return found

    def from_after(self, marks: Marks, wires: Collection[str] | None = None) -> Marks:
        """Gives each node its own marks and those of all that it leads to."""
        found = defaultdict(int, marks)
        for node in reversed(self.order):
            for source in self._sources(node, wires):
                found[source] |= found[node]
        return found

    def _sources(self, node: str, wires: Collection[str] | None) -> list[str]:
        return [output[0] for output in self.inputs[node].values() if wires is None or self.type_of(output) in wires]


def graph_of(node: str) -> str:
    """Gives the id of the subgraph that holds the node. It is empty at the top level."""
    return node.rpartition(":")[0]
