"""Compares the times of the two sides of Compare with stock, and claims no difference that may be noise."""

from typing import Any, NamedTuple

from ..prompt import ANY_TYPE, COMPARE, is_ours, links_into, with_ancestors
from .finished_job import LOADING, SAMPLING, FinishedJob, Stage, summed
from .step_time import BOTH, SIDES, STOCK, WANSPRINT, counted

RUN = "wansprint_run"
"""No node declares this input, so ComfyUI hands it to none. A new value still keeps a node out of the cache."""
COMPARED_AS = {STOCK: "reference", WANSPRINT: "candidate"}
# However even the steps are, a difference below this share, or below these seconds, is not claimed.
LEAST_SHARE = 0.05
LEAST_SECONDS = 0.1
# Forecast steps take no time, so their spread says nothing about noise. It counts up to this share.
MOST_SHARE_WITH_FORECAST = 0.25
# A stage that takes less than this share of both sides gets no row.
SMALL_SHARE = 0.01


class Side(NamedTuple):
    runs: list[dict[str, Any]]
    """Each sampler's steps."""
    parts: list[Stage]
    """Each node's time, under its stage."""

    def seconds(self, stage: str) -> float:
        return sum(part.seconds for part in self.parts if part.name == stage)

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
    spread = _spread(job, steps)
    shared = sum(part.seconds for part in stock.parts if part in ours.parts and part.name != LOADING)
    texts = [_verdict("The whole job", stock.job_seconds, ours.job_seconds, spread, shared)]
    if steps:
        texts.append(_verdict("Sampling", stock.seconds(SAMPLING), ours.seconds(SAMPLING), spread))
    elif ours.runs:
        texts.append("This workflow does not speed up sampling.")
    if any(len(run["steps_s"]) == 1 for run in ours.runs):
        texts.append("A sampler has only one step, which may include warming up: compare again for a better figure.")
    least = SMALL_SHARE * max(stock.job_seconds, ours.job_seconds)
    names = [stage.name for stage in summed(stock.parts + ours.parts) if stage.name != LOADING]
    names = [name for name in names if max(stock.seconds(name), ours.seconds(name)) >= least]
    is_measurable = _is_measurable(stock.job_seconds, ours.job_seconds, spread, shared)
    return {
        STOCK: stock.as_dict(),
        WANSPRINT: ours.as_dict(),
        "stages": [{"name": name, STOCK: stock.seconds(name), WANSPRINT: ours.seconds(name)} for name in names],
        "times_as_fast": stock.seconds(SAMPLING) / ours.seconds(SAMPLING) if ours.seconds(SAMPLING) else 1.0,
        "is_slower": is_measurable and ours.job_seconds > stock.job_seconds,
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
    return Side(in_order, job.parts(with_ancestors(job.prompt, ends)))


def _sped_up_steps(job: FinishedJob, stock: Side, ours: Side) -> list[tuple[float, float]]:
    """Pairs stock's time for each step with ours, for the samplers whose model has passed one of our nodes."""
    pairs: list[tuple[float, float]] = []
    for theirs, own in zip(stock.runs, ours.runs, strict=False):
        _, *before = with_ancestors(job.prompt, [job.real_node(own["timer"])], ("MODEL", *ANY_TYPE).__contains__)
        if any(is_ours(job.prompt[node]) for node in before):
            pairs += zip(counted(theirs["steps_s"]), counted(own["steps_s"]), strict=False)
    return pairs


def _spread(job: FinishedJob, steps: list[tuple[float, float]]) -> float:
    """Returns how far the steps disagree about the share of the time that is saved."""
    saved = [(stock - ours) / max(stock, ours) for stock, ours in steps]
    spread = max(saved, default=0) - min(saved, default=0)
    if any(each["computed"] < each["calls"] for each in job.facts("forecasts")):
        spread = min(spread, MOST_SHARE_WITH_FORECAST)
    return max(spread, LEAST_SHARE)


def _is_measurable(stock: float, ours: float, spread: float, shared: float) -> bool:
    """Tells whether two times differ by more than noise. The `shared` seconds are the same in both, so have none."""
    return abs(stock - ours) > max(LEAST_SECONDS, spread * (max(stock, ours) - shared))


def _verdict(what: str, stock: float, ours: float, spread: float, shared: float = 0.0) -> str:
    if not _is_measurable(stock, ours, spread, shared):
        return f"{what} shows no measurable difference from stock."
    return f"{what} is {stock / ours:.2f} times as fast as stock{', so it is slower' if ours > stock else ''}."
