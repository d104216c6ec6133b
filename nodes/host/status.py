"""Each node's text, on the canvas, in the log and in `/history`.

Most of the work is done later, inside a sampler, when ComfyUI has already taken our nodes' outputs or has them cached.
So the text is collected for each prompt, and joins the history when the prompt ends.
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

_lines: dict[str, dict[str, list[str]]] = {}
"""By prompt and node."""


def current_node() -> str:
    context = get_executing_context()
    return "" if context is None else context.node_id


def say(node: str, text: str, level: int = logging.INFO) -> None:
    """Adds to the node's text, once in a prompt."""
    context = get_executing_context()
    lines = [] if context is None else _lines.setdefault(context.prompt_id, {}).setdefault(node, [])
    if text not in lines:
        lines.append(text)
        log.log(level, "WanSprint: %s", text)
        _show(node)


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
            get_progress_state().finish_progress(node)
            _show(node)


def write_to_history() -> None:
    queue = PromptServer.instance.prompt_queue
    task_done = queue.task_done

    def task_done_with_text(item_id: int, history_result: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        prompt_id = queue.currently_running[item_id][1]
        outputs = dict(history_result.get("outputs", {}))
        for node, lines in _lines.pop(prompt_id, {}).items():
            outputs[node] = {**outputs.get(node, {}), "text": ["\n".join(lines)]}
        task_done(item_id, {**history_result, "outputs": outputs}, *args, **kwargs)

    queue.task_done = task_done_with_text


def _show(node: str, *passing: str) -> None:
    context, server = get_executing_context(), PromptServer.instance
    if context is not None and server.client_id is not None:
        lines = [*_lines.get(context.prompt_id, {}).get(node, []), *passing]
        server.send_sync(EVENT, {"node": node, "text": "\n".join(lines)}, server.client_id)
