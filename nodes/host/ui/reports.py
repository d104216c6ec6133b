"""What each node has said in a prompt, and what is said again when ComfyUI answers from its cache."""

import hashlib
import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ....wansprint.engine.reporter import DETAIL, RESULT, Level
from ....wansprint.util.codes import Code
from ..prompt import Prompt, in_order, output_nodes, with_ancestors

LEVELS = {DETAIL: "detail", logging.INFO: "info", RESULT: "result", logging.ERROR: "error"}
MOST_REMEMBERED = 1024


@dataclass(frozen=True)
class Line:
    text: str
    level: Level
    source: str
    """The node that was running, which is often a sampler."""
    key: str | None = None
    """A later line with the same key takes its place."""
    folded: bool = False
    """Shown only on request."""
    cached: bool = False
    """From the earlier prompt in which its source ran."""

    def as_dict(self) -> dict[str, Any]:
        if isinstance(self.level, Code):
            return {"text": self.text, "level": "warning", "code": self.level.value, "cached": self.cached}
        return {"text": self.text, "level": LEVELS[self.level], "cached": self.cached}


@dataclass
class NodeReport:
    lines: list[Line] = field(default_factory=list)
    facts: dict[str, list[Any]] = field(default_factory=dict)

    def add(self, line: Line) -> bool:
        """Whether it changes what is shown."""
        before = self.shown()
        if line not in self.lines:
            self.lines = [*(old for old in self.lines if line.key is None or old.key != line.key), line]
        return self.shown() != before

    def shown(self) -> list[Line]:
        """Each text once. What this prompt has confirmed is no longer from an earlier one."""
        by_text: dict[str, Line] = {}
        for line in self.lines:
            if line.text not in by_text or by_text[line.text].cached:
                by_text[line.text] = line
        return list(by_text.values())

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.shown() if not line.folded)

    def as_dict(self) -> dict[str, Any]:
        lines = [line.as_dict() for line in self.shown() if not line.folded]
        details = [line.as_dict() for line in self.shown() if line.folded]
        return {"lines": lines, **({"details": details} if details else {}), **self.facts}


class EarlierLines:
    """By the node that was running and all that leads to it, which is what ComfyUI's cache goes by."""

    def __init__(self) -> None:
        self._said: OrderedDict[tuple[str, bytes], list[tuple[str, Line]]] = OrderedDict()

    def keep(self, prompt: Prompt, reports: Mapping[str, NodeReport], ran: Iterable[str]) -> None:
        said: dict[str, list[tuple[str, Line]]] = {}
        for node, report in reports.items():
            for line in report.lines:
                if not line.cached and line.source in prompt:
                    said.setdefault(line.source, []).append((node, line))
        for source in said.keys() | (self._sources & prompt.keys() & set(ran)):
            self._said[key := _key(prompt, source)] = said.get(source, [])
            self._said.move_to_end(key)
        while len(self._said) > MOST_REMEMBERED:
            self._said.popitem(last=False)

    def of(self, prompt: Prompt, cached: Iterable[str]) -> Iterator[tuple[str, Line]]:
        """Each with the node that shows it."""
        if sources := self._sources & set(cached):
            used = {node: prompt[node] for node in with_ancestors(prompt, output_nodes(prompt))}
            for source in in_order(used):
                if source in sources and (key := _key(prompt, source)) in self._said:
                    self._said.move_to_end(key)
                    yield from ((node, replace(line, cached=True)) for node, line in self._said[key])

    @property
    def _sources(self) -> set[str]:
        return {source for source, _ in self._said}


def _key(prompt: Prompt, node: str) -> tuple[str, bytes]:
    entries = [
        (each, prompt[each].get("class_type"), prompt[each].get("inputs")) for each in with_ancestors(prompt, [node])
    ]
    return node, hashlib.sha256(ascii(entries).encode()).digest()
