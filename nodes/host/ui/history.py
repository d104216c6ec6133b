"""Adds our nodes' reports, every node's time and a summary to `/history`, for a prompt that holds one of our nodes."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from comfy_execution.progress import ProgressHandler, ProgressRegistry, get_progress_state

from ....wansprint.engine.reporter import RESULT
from ....wansprint.util.codes import Code
from ....wansprint.util.libraries import features
from ..prompt import OPTIMIZE, Prompt, is_ours, running_prompt, title_of
from . import status
from .advice import best_advice
from .against_stock import is_comparison, speed_against_stock
from .finished_job import FinishedJob
from .job_summary import EarlierRuns, sentence
from .reports import Line, LineCache, NodeReport

KEY = "wansprint"
EVENT = "wansprint.job"
TIMES = "The time of each node"
SUMMARY = "The summary of a job"
CACHED_TEXT = "The text of cached nodes"
OUTCOMES = {"execution_error": "error", "execution_interrupted": "cancelled"}

line_cache = LineCache()
earlier_runs = EarlierRuns()


class NodeTimer(ProgressHandler):
    """Times each node of a prompt. A node that expands into others gets their time too."""

    def __init__(self, registry: ProgressRegistry) -> None:
        super().__init__(KEY)
        self.prompt = registry.dynprompt
        self.began = time.perf_counter()
        self.running: str | None = None
        self.since = self.began
        self.seconds: dict[str, float] = {}

    def start_handler(self, node_id: str, *_: Any) -> None:
        self.stop()  # A node that waits for a lazy input or for its expansion never says that it paused.
        self.running = node_id
        self.since = time.perf_counter()

    def finish_handler(self, node_id: str, *_: Any) -> None:
        if node_id == self.running:
            self.stop()

    def stop(self) -> None:
        if self.running is not None:
            with features.using(TIMES):
                node = self.prompt.get_real_node_id(self.running)
                self.seconds[node] = self.seconds.get(node, 0) + time.perf_counter() - self.since
        self.running = None


def start_timer() -> None:
    get_progress_state().register_handler(NodeTimer(get_progress_state()))


def repeat_cached_lines(prompt_id: str, cached: list[str]) -> None:
    """Shows again the lines that were reported when the cached nodes last ran."""
    lines = list(line_cache.lines_of(running_prompt(), cached))
    for node, line in lines:
        status.reports.setdefault(prompt_id, {}).setdefault(node, NodeReport()).add(line)
    for node in dict(lines):
        status.show(prompt_id, node)


def with_reports(running: Mapping[int, Any], item: int, result: Any, /, *rest: Any, **named: Any) -> tuple[Any, ...]:
    """Takes the queue's running items and the arguments of `task_done`. Returns the positional ones, with our data."""
    _, prompt_id, prompt, *_ = running[item]
    outcome = rest[0] if rest else named.get("status")
    events = dict(getattr(outcome, "messages", ()))
    return (item, _extended(result, prompt_id, prompt, events), *rest)


def _extended(result: dict[str, Any], prompt_id: str, prompt: Prompt, events: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a prompt's entry with our nodes' text and the `wansprint` key, and sends both to the canvas."""
    reports = status.reports.pop(prompt_id, {})
    ours = [node for node, entry in prompt.items() if is_ours(entry)]
    cached = events.get("execution_cached", {}).get("nodes", [])
    has_ours = bool(reports or ours)
    if has_ours:
        with features.using(CACHED_TEXT):
            line_cache.keep(prompt, reports, prompt.keys() - cached)
    job: dict[str, Any] = _outcome(prompt, reports, events) | {"seconds": 0, "times": []}
    with features.using(TIMES):
        job |= _times(prompt_id, prompt, cached)
    if job["outcome"] == "success" and job["times"]:
        with features.using(SUMMARY):
            job |= _summed_up(prompt, job, reports, has_ours)
    if not has_ours:
        if "summary" in job:
            status.send(EVENT, prompt_id, {**job, "warnings": [], "nodes": {}, "outputs": {}})
        return result
    reports = {node: report for node, report in reports.items() if report.lines}
    outputs = dict(result.get("outputs", {}))
    for node, report in reports.items():
        outputs[node] = {**outputs.get(node, {}), "text": [report.text]}
    job |= {"warnings": _warnings(reports), "nodes": {node: report.as_dict() for node, report in reports.items()}}
    status.send(EVENT, prompt_id, {**job, "outputs": {node: outputs[node] for node in ours if node in outputs}})
    return {**result, "outputs": outputs, KEY: job}


def _summed_up(prompt: Prompt, timed: dict[str, Any], reports: dict[str, NodeReport], has_ours: bool) -> dict[str, Any]:
    """Returns the job in an artist's words, and puts its sentence first on each Optimize node that took part.

    A prompt without our nodes is only remembered, unless the same work has run with them before.
    """
    times = {row["node"]: row["seconds"] for row in timed["times"] if not row["cached"] and row["node"] in prompt}
    job = FinishedJob(prompt, timed["seconds"], times, reports, get_progress_state().dynprompt.get_real_node_id)
    if is_comparison(job):
        return {"against_stock": speed_against_stock(job)}
    earlier = earlier_runs.add(job)
    if not has_ours and not earlier:
        return {}
    summary = sentence(job, earlier)
    for node, report in reports.items():
        if prompt.get(node, {}).get("class_type") == OPTIMIZE:
            report.lines.insert(0, Line(summary, RESULT, node))
    found = {"summary": summary, "stages": [stage._asdict() for stage in job.stages]}
    advice = best_advice(job) if has_ours else None
    return {**found, "advice": {"text": advice.text, "node": advice.node}} if advice else found


def _outcome(prompt: Prompt, reports: dict[str, NodeReport], events: Mapping[str, Any]) -> dict[str, Any]:
    """Returns how the prompt ended. If one of our nodes failed, the cause replaces that node's report."""
    outcome = next((word for event, word in OUTCOMES.items() if event in events), "success")
    if outcome != "error":
        return {"outcome": outcome}
    node = events["execution_error"]["node_id"]
    text = events["execution_error"]["exception_message"].strip()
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


def _times(prompt_id: str, prompt: Mapping[str, Any], cached: list[str]) -> dict[str, Any]:
    registry = get_progress_state()
    timer = registry.handlers.get(KEY) if registry.prompt_id == prompt_id else None
    if timer is None:
        return {}
    timer.stop()
    times = []
    for node, seconds in (dict.fromkeys(cached, 0.0) | timer.seconds).items():
        entry = prompt.get(node, {})
        row = {"node": node, "class_type": entry.get("class_type"), "title": title_of(entry), "seconds": seconds}
        times.append({**row, "cached": node not in timer.seconds})
    return {"seconds": time.perf_counter() - timer.began, "times": times}
