"""Each node's text, on the canvas and in the log.

Most of the work is done later, inside a sampler, when ComfyUI has already taken our nodes' outputs or has them cached.
So the text is collected for each prompt, and `history` adds it to the prompt's entry at the end.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ....wansprint.engine.reporter import DETAIL, RESULT, Message, Reporter, Topic, log_message
from ....wansprint.util.errors import WanSprintError
from ....wansprint.util.libraries import features

EVENT = "wansprint.status"
LEVELS = {DETAIL: "detail", logging.INFO: "info", RESULT: "result", logging.WARNING: "warning", logging.ERROR: "error"}

Report = dict[str, Any]
"""A node's `lines`, each with its `text` and `level`, and its facts."""


class PromptReports:
    """Each node's report, until its prompt has ended."""

    def __init__(self) -> None:
        self._by_prompt: dict[str, dict[str, Report]] = {}

    def of(self, node: str) -> Report:
        context = get_executing_context()
        by_node = {} if context is None else self._by_prompt.setdefault(context.prompt_id, {})
        return by_node.setdefault(node, {"lines": []})

    def take(self, prompt_id: str) -> dict[str, Report]:
        return {node: report for node, report in self._by_prompt.pop(prompt_id, {}).items() if report["lines"]}


reports = PromptReports()


class NodeReporter(Reporter):
    """Knows which nodes made a MODEL, so that work done inside a sampler is reported where it was asked for.

    Branches share it, so it never changes.
    """

    def __init__(self, notes: tuple[tuple[str, Message], ...] = ()) -> None:
        super().__init__()
        self.notes = notes
        """What each node said when it ran."""

    def with_note(self, message: Message) -> "NodeReporter":
        """For the node that is running."""
        say(current_node(), message.text, message.level)
        return NodeReporter((*self.notes, (current_node(), message)))

    def repeat(self) -> None:
        """A cached node does not run again, but still shaped this video."""
        for node, message in self.notes:
            say(node, message.text, message.level, logged=False)

    def node(self, topic: Topic | None = None) -> str:
        """The one for this topic, else the last of ours, else the one that is running."""
        last = self.notes[-1][0] if self.notes else current_node()
        return next((node for node, message in self.notes if message.topic is topic), last)

    def say(self, topic: Topic, text: str, level: int = logging.INFO) -> None:
        say(self.node(topic), text, level)

    def record(self, topic: Topic, kind: str, fact: object) -> None:
        record(self.node(topic), kind, fact)

    @contextmanager
    def progress(self, topic: Topic, stage: str) -> Iterator[Callable[[float, str], None]]:
        with progress(self.node(topic)) as update:
            yield lambda done, detail: update(done, f"{stage}, {detail}" if detail else stage)

    @contextmanager
    def failing_on(self, topic: Topic) -> Iterator[None]:
        """ComfyUI marks the sampler, so an error is also shown on our node, and names it."""
        try:
            yield
        except WanSprintError as error:
            self.say(topic, str(error), logging.ERROR)
            raise WanSprintError(f"WanSprint {topic.value} (node {self.node(topic)}): {error}") from None


def current_node() -> str:
    context = get_executing_context()
    return "" if context is None else context.node_id


def say(node: str, text: str, level: int = logging.INFO, logged: bool = True) -> None:
    """Adds to the node's text, once in a prompt. A warning or an error stands out on the canvas."""
    lines = reports.of(node)["lines"]
    if all(line["text"] != text for line in lines):
        lines.append({"text": text, "level": LEVELS[level]})
        if logged:
            log_message(text, level)
        _show(node)


def record(node: str, kind: str, fact: object) -> None:
    """For API clients, as data, once in a prompt."""
    if fact not in (facts := reports.of(node).setdefault(kind, [])):
        facts.append(fact)


@contextmanager
def progress(node: str) -> Iterator[Callable[[float, str], None]]:
    """Gives `update(fraction, text)`: a bar on the node, and a passing line under its text. It sees a cancel."""
    bar = ProgressBar(100, node_id=node)
    shown = None

    def update(fraction: float, text: str) -> None:
        nonlocal shown
        throw_exception_if_processing_interrupted()
        if text != shown:
            shown = text
            bar.update_absolute(round(100 * fraction))
            _show(node, text)

    try:
        yield update
    finally:
        if shown is not None:
            if node != current_node():
                with features.using("Ending a node's progress bar"):
                    from comfy_execution.progress import get_progress_state

                    get_progress_state().finish_progress(node)
            _show(node)


def say_as_output(lines: Sequence[tuple[str, int]]) -> dict[str, list[Any]]:
    """On the running node, and as its `ui`, which is all that ComfyUI shows of it once it is cached."""
    for text, level in lines:
        say(current_node(), text, level)
    warnings = [text for text, level in lines if level == logging.WARNING]
    return {"text": ["\n".join(text for text, _ in lines)], "warnings": warnings}


def text_of(lines: list[dict[str, str]]) -> str:
    return "\n".join(line["text"] for line in lines)


def send(event: str, prompt_id: str, detail: dict[str, Any]) -> None:
    """To the client that queued the prompt. With the workflow's id, it can tell which of its tabs that was."""
    server = PromptServer.instance
    if server.client_id is None:
        return
    workflow: Any = None
    with features.using("Telling the canvas's tabs apart"):
        running = server.prompt_queue.currently_running.values()
        workflow = next((item[3] for item in running if item[1] == prompt_id), None)
    for key in ("extra_pnginfo", "workflow", "id"):
        workflow = workflow.get(key) if isinstance(workflow, dict) else None
    server.send_sync(event, {**detail, "prompt_id": prompt_id, "workflow": workflow}, server.client_id)


def _show(node: str, *passing: str) -> None:
    if (context := get_executing_context()) is not None:
        lines = [*reports.of(node)["lines"], *({"text": text, "level": "progress"} for text in passing)]
        send(EVENT, context.prompt_id, {"node": node, "text": text_of(lines), "lines": lines})


def title_of(entry: Mapping[str, Any]) -> str:
    kind, meta = entry.get("class_type"), entry.get("_meta")
    return str(meta.get("title", kind) if isinstance(meta, dict) else kind)
