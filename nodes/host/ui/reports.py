"""Holds each node's status lines for one prompt, and remembers them for when ComfyUI answers from its cache."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ....wansprint.engine.reporter import DETAIL, RESULT, Level
from ....wansprint.util.codes import Code
from ..prompt import Prompt, cache_key, in_order, output_nodes, with_ancestors

LEVELS = {DETAIL: "detail", logging.INFO: "info", RESULT: "result", logging.ERROR: "error"}
MAX_REMEMBERED = 1024


@dataclass(frozen=True)
class Line:
    text: str
    level: Level
    source: str
    """This node was running when the line was reported. It is often a sampler."""
    key: str | None = None
    """A later line with the same key takes its place."""
    folded: bool = False
    """A folded line is shown only on request."""
    cached: bool = False
    """A cached line comes from the earlier prompt in which its source ran."""

    def as_dict(self) -> dict[str, Any]:
        if isinstance(self.level, Code):
            return {"text": self.text, "level": "warning", "code": self.level.value, "cached": self.cached}
        return {"text": self.text, "level": LEVELS[self.level], "cached": self.cached}


@dataclass
class NodeReport:
    lines: list[Line] = field(default_factory=list)
    facts: dict[str, list[Any]] = field(default_factory=dict)

    def add(self, line: Line) -> bool:
        """Adds a line, and tells whether that changes what is shown."""
        before = self.shown()
        if line not in self.lines:
            self.lines = [*(old for old in self.lines if line.key is None or old.key != line.key), line]
        return self.shown() != before

    def shown(self) -> list[Line]:
        """Returns one line for each text. A line of this prompt replaces a cached one with the same text."""
        by_text: dict[str, Line] = {}
        for line in self.lines:
            if line.text not in by_text or by_text[line.text].cached:
                by_text[line.text] = line
        return list(by_text.values())

    @property
    def text(self) -> str:
        """The whole text, with the folded lines last."""
        return "\n".join(line.text for line in sorted(self.shown(), key=lambda line: line.folded))

    def as_dict(self) -> dict[str, Any]:
        groups: dict[str, list[Any]] = {"lines": []}
        for line in self.shown():
            groups.setdefault("details" if line.folded else "lines", []).append(line.as_dict())
        return groups | self.facts


class LineCache:
    """An LRU cache of status lines. Like ComfyUI's cache, it is keyed by the node that ran and all its ancestors."""

    def __init__(self) -> None:
        self._lines: OrderedDict[tuple[str, bytes], list[tuple[str, Line]]] = OrderedDict()

    def keep(self, prompt: Prompt, reports: Mapping[str, NodeReport], ran: Iterable[str]) -> None:
        """Stores a finished prompt's new lines. A node that `ran` and reported nothing loses its old ones."""
        by_source: dict[str, list[tuple[str, Line]]] = {}
        for node, report in reports.items():
            for line in report.lines:
                if not line.cached and line.source in prompt:
                    by_source.setdefault(line.source, []).append((node, line))
        for source in by_source.keys() | (self._sources() & prompt.keys() & set(ran)):
            key = cache_key(prompt, source)
            self._lines[key] = by_source.get(source, [])
            self._lines.move_to_end(key)
        while len(self._lines) > MAX_REMEMBERED:
            self._lines.popitem(last=False)

    def lines_of(self, prompt: Prompt, cached: Iterable[str]) -> Iterator[tuple[str, Line]]:
        """Yields the lines from when the `cached` nodes ran, each after the id of the node that shows it."""
        sources = self._sources() & set(cached)
        if not sources:
            return
        used = {node: prompt[node] for node in with_ancestors(prompt, output_nodes(prompt))}
        for key in (cache_key(prompt, source) for source in in_order(used) if source in sources):
            if key in self._lines:
                self._lines.move_to_end(key)
                yield from ((node, replace(line, cached=True)) for node, line in self._lines[key])

    def _sources(self) -> set[str]:
        return {source for source, _ in self._lines}
