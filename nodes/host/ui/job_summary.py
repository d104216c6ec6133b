"""Sums up a job in one sentence, beside the last run of the same work at another quality or without Optimize."""

import hashlib
import re
from collections import OrderedDict

from comfy_execution.graph_utils import is_link

from ....wansprint.util.errors import figure
from ..prompt import SPEED_UPS, Link, Prompt, in_order, output_nodes, with_ancestors
from .finished_job import LOADING, SAMPLING, FinishedJob

MAX_REMEMBERED = 256
# These inputs change the video or its name, but not the time that it takes. The canvas adds the last by itself.
SAME_WORK = re.compile(r"(noise_)?seed|text|prompt|filename_prefix|video-preview")
# Loading is named where it is at least this share of a job.
NOTABLE_LOADING = 0.15


class EarlierRuns:
    """Remembers how long each piece of work last took in each setting, until the server stops."""

    def __init__(self) -> None:
        self._runs: OrderedDict[bytes, dict[str, str]] = OrderedDict()

    def add(self, job: FinishedJob) -> str | None:
        """Stores a job that has sampled. Returns words on the latest run of the same work in another setting."""
        if not job.nodes_in(SAMPLING):
            return None
        key = _work_of(job)
        others = self._runs.pop(key, {})
        others.pop(job.setting, None)
        self._runs[key] = {**others, job.setting: f"the last run {job.setting} took {_time_of(job)}"}
        if len(self._runs) > MAX_REMEMBERED:
            self._runs.popitem(last=False)
        return next(reversed(others.values()), None)


def sentence(job: FinishedJob, earlier: str | None) -> str:
    if not job.nodes_in(SAMPLING) and not job.in_steps:
        used = with_ancestors(job.prompt, output_nodes(job.prompt))
        is_cached = any(job.stage_of(node) == SAMPLING for node in used)
        return (
            f"The job took {figure(job.seconds)} s{', and reused the sampling of an earlier run' if is_cached else ''}."
        )
    text = f"{job.setting[0].upper()}{job.setting[1:]} the job took {_time_of(job)}"
    checks = _checks_of(job)
    if checks:
        text += f", and {checks}"
    return f"{text}; {earlier}." if earlier else f"{text}."


def _time_of(job: FinishedJob) -> str:
    """Gives a job's time, and says if loading is part of it. How long a stock sampler loads is not known."""
    text = f"{figure(job.seconds)} s"
    if not job.in_steps:
        return f"{text} (with loading)" if job.loaders else text
    if job.loading >= NOTABLE_LOADING * job.seconds:
        return f"{text} ({figure(job.loading)} s of it {LOADING.lower()})"
    return text


def _checks_of(job: FinishedJob) -> str | None:
    """Says what the checks on attention, on the 8-bit blocks and on the forecast have found."""
    guards = job.facts("guard")
    blocks = job.facts("blocks")
    forecast_error = max((each["worst_error"] for each in job.facts("forecasts")), default=0)
    if any(each["recomputed"] or each["remembered"] for each in guards) or any(each["in_16_bits"] for each in blocks):
        text = "the checks on the picture had some of the work redone more exactly"
    elif guards or blocks:
        text = "the checks on the picture held"
    elif forecast_error:
        return f"its forecast steps were up to {forecast_error:.0%} off"
    elif job.qualities == ["exact"]:
        return "the picture needed no checks"
    else:
        return "no check on the picture ran" if job.qualities else None
    return f"{text}, with forecast steps up to {forecast_error:.0%} off" if forecast_error else text


def _work_of(job: FinishedJob) -> bytes:
    """Hashes the samplers and outputs that ran, with all that leads to them but our speed-ups and SAME_WORK."""
    ends = [*job.nodes_in(SAMPLING), *filter(job.times.__contains__, output_nodes(job.prompt))]
    prompt = {node: job.prompt[node] for node in with_ancestors(job.prompt, ends)}
    hashes: dict[str, bytes] = {}
    for node in in_order(prompt):
        inputs = []
        for name, value in sorted(prompt[node]["inputs"].items()):
            if SAME_WORK.fullmatch(name):
                continue
            if is_link(value) and value[0] in prompt:
                source, slot = _before_speed_ups(prompt, value)
                inputs.append((name, hashes[source], slot))
            else:
                inputs.append((name, value, None))
        hashes[node] = hashlib.sha256(ascii((prompt[node].get("class_type"), inputs)).encode()).digest()
    return b"".join(sorted(hashes[node] for node in ends))


def _before_speed_ups(prompt: Prompt, link: Link) -> Link:
    """Returns the link that would take this one's place if our speed-ups were bypassed."""
    entry = prompt[link[0]]
    name = dict(enumerate(SPEED_UPS.get(entry.get("class_type", ""), ()))).get(link[1])
    source = entry["inputs"].get(name)
    return _before_speed_ups(prompt, source) if is_link(source) and source[0] in prompt else link
