"""Which nodes made a MODEL, so that work done inside a sampler is reported where it was asked for."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

from ...wansprint.errors import WanSprintError
from . import status


class Role(Enum):
    FUSE = "Fuse"
    QUANTIZE = "Quantize"
    COMPILE = "Compile"
    ATTENTION = "Attention"
    EXECUTOR = "Executor"
    FIRST = "the first of our nodes"


@dataclass(frozen=True)
class Note:
    role: Role
    node: str
    text: str
    level: int


@dataclass(frozen=True)
class Notes:
    entries: tuple[Note, ...] = ()

    def add(self, role: Role, text: str, level: int = logging.INFO) -> "Notes":
        """For the node that is running."""
        note = Note(role, status.current_node(), text, level)
        status.say(note.node, text, level)
        return Notes((*self.entries, note))

    def repeat(self) -> None:
        """A cached node does not run again, but still shaped this video."""
        for note in self.entries:
            status.say(note.node, note.text, note.level, logged=False)

    @property
    def last_node(self) -> str:
        """The last of ours, else the one that is running."""
        return self.entries[-1].node if self.entries else status.current_node()

    def node(self, role: Role) -> str:
        return next((note.node for note in self.entries if note.role is role), self.last_node)

    def say(self, role: Role, text: str, level: int = logging.INFO) -> None:
        status.say(self.node(role), text, level)

    @contextmanager
    def failing_on(self, role: Role) -> Iterator[None]:
        """ComfyUI marks the sampler, so an error is also shown on our node, and names it."""
        try:
            yield
        except WanSprintError as error:
            self.say(role, str(error), logging.ERROR)
            raise WanSprintError(f"WanSprint {role.value} (node {self.node(role)}): {error}") from None
