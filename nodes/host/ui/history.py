"""Adds our nodes' reports and every node's time to `/history`, for a prompt that holds one of our nodes.

ComfyUI has no way to add to a finished node's output, and drops its progress handlers before each prompt. So the calls
that start a prompt, name its cached nodes and end it are wrapped.
"""

import logging
import time
from collections.abc import Mapping
from typing import Any

import execution
from comfy_execution.progress import ProgressHandler, ProgressRegistry, get_progress_state
from server import PromptServer

from ....wansprint.util.codes import Code
from ....wansprint.util.libraries import features
from ..prompt import Prompt, is_ours, running_prompt, title_of
from . import status
from .reports import EarlierLines, Line, NodeReport
from .step_time import speed

KEY, EVENT = "wansprint", "wansprint.job"
HISTORY, TIMES = "Our nodes' text in /history", "The time of each node"
EARLIER = "The text of cached nodes"
OUTCOMES = {"execution_error": "error", "execution_interrupted": "cancelled"}

earlier_lines = EarlierLines()


class Clock(ProgressHandler):
    """A node that a workflow's node expands to counts for that one."""

    def __init__(self, registry: ProgressRegistry) -> None:
        super().__init__(KEY)
        self.prompt, self.began = registry.dynprompt, time.perf_counter()
        self.running: str | None = None
        self.since = self.began
        self.seconds: dict[str, float] = {}

    def start_handler(self, node_id: str, *_: Any) -> None:
        self.stop()  # one that waits for a lazy input or for its expansion never says that it paused
        self.running, self.since = node_id, time.perf_counter()

    def finish_handler(self, node_id: str, *_: Any) -> None:
        if node_id == self.running:
            self.stop()

    def stop(self) -> None:
        if self.running is not None:
            with features.using(TIMES):
                node = self.prompt.get_real_node_id(self.running)
                self.seconds[node] = self.seconds.get(node, 0) + time.perf_counter() - self.since
        self.running = None


def keep_history() -> None:
    """ComfyUI's worker calls them outside any node, where an error would end its queue. So none of ours may escape."""
    with features.using(TIMES):
        reset_progress = execution.reset_progress_state

        def reset_with_clock(*args: Any, **kwargs: Any) -> Any:
            result = reset_progress(*args, **kwargs)
            with features.using(TIMES):
                get_progress_state().register_handler(Clock(get_progress_state()))
            return result

        execution.reset_progress_state = reset_with_clock

    with features.using(EARLIER):
        add_message = execution.PromptExecutor.add_message

        def add_message_and_earlier_lines(executor: Any, event: str, data: Any, *args: Any, **kwargs: Any) -> Any:
            result = add_message(executor, event, data, *args, **kwargs)
            if event == "execution_cached":
                with features.using(EARLIER):
                    _say_again(data["prompt_id"], data["nodes"])
            return result

        execution.PromptExecutor.add_message = add_message_and_earlier_lines

    queue = PromptServer.instance.prompt_queue
    task_done = queue.task_done

    def task_done_with_reports(*args: Any, **kwargs: Any) -> Any:
        with features.using(HISTORY):
            item_id, result, *rest = args
            _, prompt_id, prompt, *_ = queue.currently_running[item_id]
            messages = getattr(kwargs.get("status") or next(iter(rest), None), "messages", ())
            args = (item_id, _extended(result, prompt_id, prompt, dict(messages)), *rest)
        return task_done(*args, **kwargs)

    queue.task_done = task_done_with_reports


def _say_again(prompt_id: str, cached: list[str]) -> None:
    said = list(earlier_lines.of(running_prompt(), cached))
    for node, line in said:
        status.reports.setdefault(prompt_id, {}).setdefault(node, NodeReport()).add(line)
    for node in dict(said):
        status.show(prompt_id, node)


def _extended(result: dict[str, Any], prompt_id: str, prompt: Prompt, events: Mapping[str, Any]) -> dict[str, Any]:
    reports, outputs = status.reports.pop(prompt_id, {}), dict(result.get("outputs", {}))
    ours = [node for node, entry in prompt.items() if is_ours(entry)]
    if not reports and not ours:
        return result
    cached = events.get("execution_cached", {}).get("nodes", [])
    with features.using(EARLIER):
        earlier_lines.keep(prompt, reports, prompt.keys() - cached)
    job: dict[str, Any] = _outcome(prompt, reports, events) | {"seconds": 0, "times": []}
    reports = {node: report for node, report in reports.items() if report.lines}
    for node, report in reports.items():
        outputs[node] = {**outputs.get(node, {}), "text": [report.text]}
    with features.using(TIMES):
        job |= _job(prompt_id, prompt, cached)
        seconds = {row["node"]: row["seconds"] for row in job["times"]}
        if against_stock := speed(reports, seconds, get_progress_state().dynprompt.get_real_node_id):
            job["against_stock"] = against_stock
    job |= {"warnings": _warnings(reports), "nodes": {node: report.as_dict() for node, report in reports.items()}}
    status.send(EVENT, prompt_id, {**job, "outputs": {node: outputs[node] for node in ours if node in outputs}})
    return {**result, "outputs": outputs, KEY: job}


def _outcome(prompt: Prompt, reports: dict[str, NodeReport], events: Mapping[str, Any]) -> dict[str, Any]:
    """A node of ours that failed shows the cause, in place of what it had begun to say."""
    outcome = next((word for event, word in OUTCOMES.items() if event in events), "success")
    if outcome != "error":
        return {"outcome": outcome}
    node, text = events["execution_error"]["node_id"], events["execution_error"]["exception_message"].strip()
    if is_ours(prompt.get(node, {})):
        reports[node] = NodeReport([Line(text, logging.ERROR, node)])
    return {"outcome": outcome, "error": {"node": node, "text": text}}


def _warnings(reports: Mapping[str, NodeReport]) -> list[dict[str, Any]]:
    return [
        {"code": line.level.value, "fallback": line.level.is_fallback, "node": node, "text": line.text}
        for node, report in reports.items()
        for line in report.shown()
        if isinstance(line.level, Code)
    ]


def _job(prompt_id: str, prompt: Mapping[str, Any], cached: list[str]) -> dict[str, Any]:
    registry = get_progress_state()
    clock = registry.handlers.get(KEY) if registry.prompt_id == prompt_id else None
    if clock is None:
        return {}
    clock.stop()
    times = []
    for node, seconds in (dict.fromkeys(cached, 0.0) | clock.seconds).items():
        entry = prompt.get(node, {})
        row = {"node": node, "class_type": entry.get("class_type"), "title": title_of(entry), "seconds": seconds}
        times.append({**row, "cached": node not in clock.seconds})
    return {"seconds": time.perf_counter() - clock.began, "times": times}
