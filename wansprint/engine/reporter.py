"""What the user is told: choices, warnings and progress."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from time import monotonic
from typing import NamedTuple

from ..util.codes import Code, CodedWarning
from ..util.errors import encodable

log = logging.getLogger(__name__)

# These are two more levels of information. A result stands before the rest, and a detail after it.
RESULT = logging.INFO + 1
DETAIL = logging.INFO - 1
Level = int | Code
"""A warning has its code in place of a level."""

# A first trial of the matmul kernels, or of the attention kernels, takes this long on a usual machine.
TRIAL_SECONDS = 10

OnProgress = Callable[[str, float, str], None]
"""Gets a stage's name, the share of it that is done, and a detail. It cancels by raising."""


class Topic(Enum):
    """ComfyUI shows a message on the node of that name."""

    FUSE = "Fuse"
    QUANTIZE = "Quantize"
    COMPILE = "Compile"
    ATTENTION = "Attention"
    FORECAST = "Forecast"
    EXECUTOR = "Executor"
    VAE = "VAE"
    GENERAL = "general"


class Message(NamedTuple):
    topic: Topic
    text: str
    level: Level

    @property
    def is_information(self) -> bool:
        return isinstance(self.level, int) and self.level < logging.WARNING


def no_progress(stage: str, done: float, detail: str) -> None:
    pass


def log_message(text: str, level: Level) -> None:
    number = logging.WARNING if isinstance(level, Code) else logging.INFO if level in (DETAIL, RESULT) else level
    log.log(number, "WanSprint: %s", encodable(text))


class Reporter:
    """Collects messages, each once. A host with a screen of its own overrides it."""

    def __init__(self, on_progress: OnProgress = no_progress, logged: bool = False) -> None:
        self.on_progress = on_progress
        self.logged = logged
        self.messages: list[Message] = []

    @property
    def lines(self) -> list[str]:
        return [message.text for message in self.messages if message.is_information]

    @property
    def warnings(self) -> list[str]:
        return [message.text for message in self.messages if not message.is_information]

    def say(self, topic: Topic, text: str, level: Level = logging.INFO) -> None:
        message = Message(topic, text, level)
        if message not in self.messages:
            self.messages.append(message)
            if self.logged:
                log_message(text, level)

    def warn(self, topic: Topic, code: Code, text: str) -> None:
        self.say(topic, text, code)

    def warn_all(self, topic: Topic, warnings: Iterable[CodedWarning]) -> None:
        for code, text in warnings:
            self.warn(topic, code, text)

    def record(self, topic: Topic, kind: str, fact: object) -> None:
        """Reports a fact as data, for a host whose clients cannot ask the engine."""

    def has_recorded(self, topic: Topic, kind: str) -> bool:
        return False

    @contextmanager
    def progress(self, topic: Topic, stage: str) -> Iterator[Callable[[float, str], None]]:
        """Gives `update(done, detail)`, which may cancel by raising. A stage with no update is not shown."""
        started = False

        def update(done: float, detail: str) -> None:
            nonlocal started
            started = True
            self.on_progress(stage, done, detail)

        yield update
        if started:
            self.on_progress(stage, 1, "")

    @contextmanager
    def trying(self, topic: Topic, what: str) -> Iterator[Callable[[], None]]:
        """Gives what a trial of kernels calls now and then, to show its progress and to be cancelled."""
        started = monotonic()
        with self.progress(topic, f"Trying the {what} kernels") as update:

            def check() -> None:
                seconds = int(monotonic() - started)
                update(min(seconds / TRIAL_SECONDS, 0.95), f"{seconds} s" if seconds else "")

            yield check

    def failing_on(self, topic: Topic) -> AbstractContextManager[None]:
        """Wraps work whose errors belong to this topic."""
        return nullcontext()

    def __str__(self) -> str:
        return "\n".join([*self.lines, *(f"Warning: {warning}" for warning in self.warnings)])
