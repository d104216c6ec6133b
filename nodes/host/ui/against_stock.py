"""Compares the times of the two sides of Compare with stock, and claims no difference that may be noise."""

from typing import Any, NamedTuple

from ....wansprint.util.noise import differ, spread_of
from ..prompt import ANY_TYPE, COMPARE, MODEL_SUFFIXES, TIMER, is_ours, links_into, texts_in, with_ancestors
from .finished_job import LOADED_TYPES, LOADING, SAMPLING, FinishedJob, JobStage, summed
from .step_time import BOTH, SIDES, STOCK, WANSPRINT, counted

RUN = "wansprint_run"
"""No node declares this input, so ComfyUI hands it to none. A new value still keeps a node out of the cache."""
ON_STOCK = ", on stock"
"""This ends the title of a node's copy on stock's side."""
COMPARED_AS = {STOCK: "reference", WANSPRINT: "candidate"}
# A stage that takes less than this share of both sides gets no row.
SMALL_SHARE = 0.01

warmed_up: set[tuple[frozenset[str], str]] = set()
"""Holds the model files and the setting of each comparison so far."""


class Side(NamedTuple):
    runs: list[dict[str, Any]]
    """Each sampler's steps."""
    parts: list[JobStage]
    """Each node's time, under its stage."""

    def seconds(self, *stages: str) -> float:
        return sum(part.seconds for part in self.parts if part.name in stages)

    @property
    def job_seconds(self) -> float:
        return sum(part.seconds for part in self.parts if part.name != LOADING)

    def as_dict(self) -> dict[str, float]:
        return {"job_s": self.job_seconds, "sampling_s": self.seconds(SAMPLING), "one_off_s": self.seconds(LOADING)}


def is_comparison(job: FinishedJob) -> bool:
    timed = {run.get("side") for run in job.facts("samplers")}
    return timed >= set(SIDES) or any(RUN in entry.get("inputs", ()) for entry in job.prompt.values())


def speed_against_stock(job: FinishedJob) -> dict[str, Any]:
    stock = _side(job, STOCK)
    ours = _side(job, WANSPRINT)
    steps = _sped_up_steps(job, stock, ours)
    spread = spread_of(steps, any(each["computed"] < each["calls"] for each in job.facts("forecasts")))
    stages = summed(part for part in stock.parts + ours.parts if part.name != LOADING)
    sped_up = {part.name for part in ours.parts if _is_sped_up(job, part.node)} - {LOADING}
    # Both sides do the same work in the other stages, so whatever those differ by is noise.
    noise = abs(sum(stock.seconds(each.name) - ours.seconds(each.name) for each in stages if each.name not in sped_up))
    differs = differ(stock.seconds(*sped_up), ours.seconds(*sped_up), spread, noise)
    texts = [_verdict("The whole job", stock.job_seconds, ours.job_seconds, differs)]
    sampling = stock.seconds(SAMPLING), ours.seconds(SAMPLING)
    if steps:
        texts.append(_verdict("Sampling", *sampling, differ(*sampling, spread)))
    elif ours.runs:
        texts.append("This workflow does not speed up sampling.")
    files = frozenset(text for text in texts_in(job.prompt) if text.lower().endswith(MODEL_SUFFIXES))
    if (files, job.setting) not in warmed_up:
        warmed_up.add((files, job.setting))
        texts.append("A first comparison includes some warming up, so a second gives better figures.")
    least = SMALL_SHARE * max(stock.job_seconds, ours.job_seconds)
    names = [each.name for each in stages if max(stock.seconds(each.name), ours.seconds(each.name)) >= least]
    return {
        STOCK: stock.as_dict(),
        WANSPRINT: ours.as_dict(),
        "stages": [{"name": name, STOCK: stock.seconds(name), WANSPRINT: ours.seconds(name)} for name in names],
        "times_as_fast": stock.seconds(SAMPLING) / ours.seconds(SAMPLING) if ours.seconds(SAMPLING) else 1.0,
        "is_slower": differs and ours.job_seconds > stock.job_seconds,
        "setting": job.setting,
        "text": " ".join(texts),
    }


def _side(job: FinishedJob, side: str) -> Side:
    """Collects what led to one side's video. A node that both sides share counts for each."""
    runs = [run for run in job.facts("samplers") if run.get("side") in (side, BOTH)]
    compares = (node for node, entry in job.prompt.items() if entry.get("class_type") == COMPARE)
    links = (links_into(job.prompt, node).get(COMPARED_AS[side]) for node in compares)
    ends = [*(link[0] for link in links if link), *(job.real_node(run["node"]) for run in runs)]
    in_order = sorted(runs, key=lambda run: (run["side"] == BOTH, run["timer"]))
    parts = job.parts(with_ancestors(job.prompt, ends))
    return Side(in_order, [part._replace(name=part.name.removesuffix(ON_STOCK)) for part in parts])


def _is_sped_up(job: FinishedJob, node: str) -> bool:
    """Tells whether a model, a VAE or a text encoder that the node uses has passed one of our nodes."""
    used = with_ancestors(job.prompt, [node], {*LOADED_TYPES, *ANY_TYPE, "GUIDER"}.__contains__)
    return any(is_ours(job.prompt[each]) and job.prompt[each]["class_type"] != TIMER for each in used)


def _sped_up_steps(job: FinishedJob, stock: Side, ours: Side) -> list[tuple[float, float]]:
    """Pairs stock's time for each step with ours, for the samplers whose model has passed one of our nodes."""
    pairs: list[tuple[float, float]] = []
    for theirs, own in zip(stock.runs, ours.runs, strict=False):
        if _is_sped_up(job, job.real_node(own["timer"])):
            pairs += zip(counted(theirs["steps_s"]), counted(own["steps_s"]), strict=False)
    return pairs


def _verdict(what: str, stock: float, ours: float, differs: bool) -> str:
    if not differs:
        return f"{what} shows no measurable difference from stock."
    return f"{what} is {stock / ours:.2f} times as fast as stock{', so it is slower' if ours > stock else ''}."
