"""Finds the one thing that would shorten a job most.

Each piece of advice has a rough guess of the seconds that it saves, from docs/figures.md. The guess only ranks them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ....wansprint.forecast.plan import SHORT_JOB_STEPS
from ....wansprint.util.codes import FALLBACKS, Code
from ..prompt import input_wire_types, is_ours, output_nodes, output_types
from .finished_job import DECODING, MAIN_STAGES, OTHERS, SAMPLING, FinishedJob

# Below this many tokens, which is about 480×480×29, skipping part of attention gains nothing.
SPARSE_TOKENS = 7200


class Advice(NamedTuple):
    saves: float
    text: str
    node: str
    """This is the node to look at."""


def best_advice(job: FinishedJob) -> Advice | None:
    return max([*_on_loading(job), *_on_sampling(job), *_on_decoding(job), *_on_other_nodes(job)], default=None)


def _on_loading(job: FinishedJob) -> Iterator[Advice]:
    for node, report in job.reports.items():
        disk = report.facts.get("disk", ())
        if any(each["reread_bytes"] for each in disk):
            text = "Close other programs or use smaller model files, since the job waited for the disk."
            yield Advice(sum(each["waited_s"] for each in disk), text, node)
        if any(each["compiled"] for each in report.facts.get("compile", ())):
            yield Advice(job.loading, "Run it again. This run had to compile, which is needed only once.", node)
    if job.loaders and job.in_steps:
        yield Advice(0.8 * job.loading, "Run it again. This run had to load the model files first.", job.loaders[0])


def _on_sampling(job: FinishedJob) -> Iterator[Advice]:
    samplers = job.nodes_in(SAMPLING)
    if not samplers:
        return
    seconds = sum(job.in_steps.values())
    for node in set(samplers) - job.in_steps.keys():
        text = "Choose WanSprint → Speed up this workflow, since a sampler runs without it."
        yield Advice(job.times[node] / 2, text, node)
    for node, report in job.reports.items():
        if any(line.level in FALLBACKS - {Code.STOCK_VAE} for line in report.lines):
            yield Advice(seconds / 3, "See to the warning, since a part of the speed-up does not run.", node)
    is_long = any(len(run["steps_s"]) > SHORT_JOB_STEPS for run in job.facts("samplers"))
    for node, report in job.reports.items():
        for model in report.facts.get("models", ()):
            if model["quality"] == "exact":
                yield Advice(0.4 * seconds, "Try the quality balanced, which changes details a little.", node)
            if model["quality"] == "balanced" and (is_long or model["tokens"] >= SPARSE_TOKENS):
                text = "Try the quality fastest, which changes the video a little more."
                yield Advice((0.5 if is_long else 0.2) * seconds, text, node)
    slowest = max(samplers, key=job.times.__getitem__)
    yield Advice(0.1 * seconds, "For drafts, make the video smaller or shorter.", slowest)


def _on_decoding(job: FinishedJob) -> Iterator[Advice]:
    if any(is_ours(entry) and "vae" in entry.get("inputs", ()) for entry in job.prompt.values()):
        return
    # Another pack's node may have expanded to one of ours, which the prompt does not show.
    on_our_vae = {job.real_node(call["node"]) for call in job.facts("vae")}
    for node in set(job.nodes_in(DECODING)) - on_our_vae:
        yield Advice(job.times[node] / 2, "Wire the VAE through Optimize, which decodes faster.", node)


def _on_other_nodes(job: FinishedJob) -> Iterator[Advice]:
    outputs = output_nodes(job.prompt)
    for name, seconds, node in job.stages:
        if name in (*MAIN_STAGES, OTHERS) or node in outputs:
            continue
        given = output_types(job.prompt[node].get("class_type"))
        if "IMAGE" in given and "IMAGE" in input_wire_types(job.prompt, node):
            yield Advice(seconds, f"For drafts, bypass {name}, which WanSprint does not speed up.", node)
