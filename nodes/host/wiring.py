"""Indexes a prompt's wires, so that a question about ancestors or descendants is answered for all nodes in one pass."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .prompt import MODEL_SUFFIXES, Prompt, in_order, links_into, texts_in, title_of

Output = tuple[str, int]
"""An output is a node's id and the number of its slot."""
Masks = Mapping[str, int]
"""Each node has a set of flags, stored as a bit mask."""


class Wiring:
    def __init__(self, prompt: Any, output_types: Callable[[object], list[str]]) -> None:
        """Indexes a prompt that a client sent, or refuses it. `output_types` lists the outputs of a node class."""
        self.order = in_order(prompt)
        self.prompt: Prompt = prompt
        self.types = {node: output_types(entry.get("class_type")) for node, entry in prompt.items()}
        self.inputs = {
            node: {name: (source, slot) for name, (source, slot) in links_into(prompt, node).items()} for node in prompt
        }
        self.consumers: defaultdict[Output, set[str]] = defaultdict(set)
        self._files: dict[str, tuple[int, str]] = {}
        """Holds the distance in wires to the nearest model file's name at or before each node, and that name."""
        for node in self.order:
            files = [(0, text) for text in texts_in(prompt[node]["inputs"]) if text.lower().endswith(MODEL_SUFFIXES)]
            for source, slot in self.inputs[node].values():
                self.consumers[source, slot].add(node)
                if source in self._files:
                    distance, name = self._files[source]
                    files.append((distance + 1, name))
            if files:
                self._files[node] = min(files, key=lambda file: file[0])

    def kind(self, node: str) -> str:
        return str(self.prompt[node].get("class_type"))

    def type_of(self, output: Output) -> str:
        return dict(enumerate(self.types[output[0]])).get(output[1], "*")

    def file_of(self, loader: str) -> str:
        """Returns the name of a loader's file, which may arrive by a wire, or else the loader's title."""
        return self._files[loader][1] if loader in self._files else title_of(self.prompt[loader])

    def from_ancestors(self, masks: Masks, wires: Collection[str] | None = None) -> Masks:
        """Returns each node's own flags joined with its ancestors'. `wires` limits the types that are followed."""
        found = defaultdict(int, masks)
        for node in self.order:
            for source in self._sources(node, wires):
                found[node] |= found[source]
        return found

    def from_descendants(self, masks: Masks, wires: Collection[str] | None = None) -> Masks:
        """Returns each node's own flags joined with its descendants'."""
        found = defaultdict(int, masks)
        for node in reversed(self.order):
            for source in self._sources(node, wires):
                found[source] |= found[node]
        return found

    def _sources(self, node: str, wires: Collection[str] | None) -> list[str]:
        return [output[0] for output in self.inputs[node].values() if wires is None or self.type_of(output) in wires]


def graph_of(node: str) -> str:
    """Returns the id of the subgraph that holds the node, which is empty at the top level."""
    return node.rpartition(":")[0]


def lowest_bit(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
