"""Shows work that is done inside a sampler on the node that asked for it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ....wansprint.engine.reporter import Level, Message, OnProgress, Reporter, Topic
from ....wansprint.util.codes import Code
from ....wansprint.util.errors import WanSprintError
from ..prompt import current_node
from . import status


@dataclass(frozen=True)
class OptimizeSettings:
    node: str
    quality: str
    strict: bool
    messages: tuple[Message, ...] = ()
    """Of its own choices. A node further on may still override one, so they wait until the model is used."""


class NodeReporter(Reporter):
    """Knows which nodes made a MODEL. Branches share it, so it never changes."""

    def __init__(self, notes: tuple[tuple[str, Message], ...] = (), optimize: OptimizeSettings | None = None) -> None:
        super().__init__()
        self.notes = notes
        """What each node said when it ran."""
        self.optimize = optimize

    def with_note(self, message: Message, node: str | None = None) -> "NodeReporter":
        """By default for the node that is running."""
        node = node or current_node()
        status.say(node, message.text, message.level)
        return NodeReporter((*self.notes, (node, message)), self.optimize)

    def has_noted(self, text: str) -> bool:
        return any(message.text == text for _, message in self.notes)

    def repeat(self) -> None:
        """A cached node does not run again, but still shaped this video."""
        for node, message in self.notes:
            self._say_on(node, message, logged=False)
        for message in self.optimize.messages if self.optimize else ():
            if self.own_node(message.topic) is None:
                self.say(*message)

    def own_node(self, topic: Topic | None) -> str | None:
        """The node that is there for this topic alone, as Quantize is."""
        return next((node for node, message in self.notes if message.topic is topic), None)

    def node(self, topic: Topic | None = None) -> str:
        """The one for this topic, else Optimize, else the last of ours, else the one that is running."""
        last = self.notes[-1][0] if self.notes else current_node()
        return self.own_node(topic) or (self.optimize.node if self.optimize else last)

    def is_optimize(self, node: str) -> bool:
        return self.optimize is not None and self.optimize.node == node

    def say(self, topic: Topic, text: str, level: Level = logging.INFO) -> None:
        self._say_on(self.node(topic), Message(topic, text, level))

    def show(self, topic: Topic, text: str) -> None:
        """Information that Optimize does not fold away."""
        status.say(self.node(topic), text)

    def record(self, topic: Topic, kind: str, fact: object) -> None:
        status.record(self.node(topic), kind, fact)

    def has_recorded(self, topic: Topic, kind: str) -> bool:
        return kind in status.report_of(self.node(topic)).facts

    @contextmanager
    def progress(self, topic: Topic, stage: str) -> Iterator[Callable[[float, str], None]]:
        with status.progress(self.node(topic)) as update:
            yield partial(shown_by(update), stage)

    @contextmanager
    def failing_on(self, topic: Topic) -> Iterator[None]:
        """ComfyUI marks the sampler, so an error is also shown on our node, and names it."""
        try:
            yield
        except WanSprintError as error:
            node = self.node(topic)
            raise _shown_error(node, "Optimize" if self.is_optimize(node) else topic.value, str(error)) from None

    def _say_on(self, node: str, message: Message, logged: bool = True) -> None:
        """Optimize has a summary of its own, and folds the rest away."""
        folded = self.is_optimize(node) and message.is_information
        status.say(node, message.text, message.level, logged, folded=folded)
        if self.optimize and self.optimize.strict and isinstance(message.level, Code) and message.level.is_fallback:
            text = f"Stopped, since strict is on ({message.level.value}). {message.text}"
            raise _shown_error(self.optimize.node, "Optimize", text)


def shown_by(update: Callable[[float, str], None]) -> OnProgress:
    """`update` is that of `status.progress`."""
    return lambda stage, done, detail: update(done, f"{stage}, {detail}" if detail else stage)


def _shown_error(node: str, name: str, text: str) -> WanSprintError:
    status.say(node, text, logging.ERROR)
    return WanSprintError(f"WanSprint {name} (node {node}): {text}")
