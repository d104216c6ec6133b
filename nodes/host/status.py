"""Each node's text, on the canvas and in the log.

Most of the work is done later, inside a sampler, when ComfyUI has already taken our nodes' outputs or has them cached.
So the text is collected for each prompt, and `history` adds it to the prompt's entry at the end.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from comfy.utils import ProgressBar
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context
from server import PromptServer

log = logging.getLogger(__name__)

EVENT = "wansprint.status"
# Two more kinds of information: the canvas shows a result before the rest, and a detail after it.
RESULT, DETAIL = logging.INFO + 1, logging.INFO - 1
LEVELS = {DETAIL: "detail", logging.INFO: "info", RESULT: "result", logging.WARNING: "warning", logging.ERROR: "error"}

Report = dict[str, Any]
"""A node's `lines`, each with its `text` and `level`, and its facts."""

_reports: dict[str, dict[str, Report]] = {}
"""By prompt and node."""


def current_node() -> str:
    context = get_executing_context()
    return "" if context is None else context.node_id


def say(node: str, text: str, level: int = logging.INFO, logged: bool = True) -> None:
    """Adds to the node's text, once in a prompt. A warning or an error stands out on the canvas."""
    lines = _report(node)["lines"]
    if all(line["text"] != text for line in lines):
        lines.append({"text": text, "level": LEVELS[level]})
        if logged:
            log.log(logging.INFO if level in (DETAIL, RESULT) else level, "WanSprint: %s", text)
        _show(node)


def record(node: str, kind: str, fact: object) -> None:
    """For API clients, as data, once in a prompt."""
    if fact not in (facts := _report(node).setdefault(kind, [])):
        facts.append(fact)


@contextmanager
def progress(node: str) -> Iterator[Callable[[float, str], None]]:
    """Gives `update(fraction, text)`: a bar on the node, and a passing line under its text."""
    bar = ProgressBar(100, node_id=node)
    shown = None

    def update(fraction: float, text: str) -> None:
        nonlocal shown
        if text != shown:
            shown = text
            bar.update_absolute(round(100 * fraction))
            _show(node, text)

    try:
        yield update
    finally:
        if shown is not None:
            if node != current_node():
                get_progress_state().finish_progress(node)
            _show(node)


def take_reports(prompt_id: str) -> dict[str, Report]:
    return {node: report for node, report in _reports.pop(prompt_id, {}).items() if report["lines"]}


def text_of(lines: list[dict[str, str]]) -> str:
    return "\n".join(line["text"] for line in lines)


def send(event: str, prompt_id: str, detail: dict[str, Any]) -> None:
    """To the client that queued the prompt. With the workflow's id, it can tell which of its tabs that was."""
    server = PromptServer.instance
    if server.client_id is not None:
        extra: Any = next(
            (item[3] for item in server.prompt_queue.currently_running.values() if item[1] == prompt_id), {}
        )
        for key in ("extra_pnginfo", "workflow", "id"):
            extra = extra.get(key) if isinstance(extra, dict) else None
        server.send_sync(event, {**detail, "prompt_id": prompt_id, "workflow": extra}, server.client_id)


def _report(node: str) -> Report:
    context = get_executing_context()
    reports = {} if context is None else _reports.setdefault(context.prompt_id, {})
    return reports.setdefault(node, {"lines": []})


def _show(node: str, *passing: str) -> None:
    if (context := get_executing_context()) is not None:
        lines = [*_report(node)["lines"], *({"text": text, "level": "progress"} for text in passing)]
        send(EVENT, context.prompt_id, {"node": node, "text": text_of(lines), "lines": lines})
