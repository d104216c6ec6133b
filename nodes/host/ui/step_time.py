"""Says how long a sampler's steps took: on the last of our nodes before it, and on a Step Timer."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....wansprint.engine.reporter import RESULT
from ....wansprint.util.errors import figure
from ..prompt import current_node
from . import status
from .reports import NodeReport

TIMER_KEY = "wansprint.timer"
SIDES = ("stock", "wansprint")
STOCK, WANSPRINT = SIDES


def time_steps(run: WrapperExecutor, guider: Any, *args: Any) -> Any:
    reporter = guider.model_patcher.reporter
    return _timed(reporter.node(), reporter.optimize is not None, {}, run, guider, *args)


def with_timer(model: ModelPatcher, side: str) -> ModelPatcher:
    """Returns a clone of any model that times its steps. It replaces an earlier timer on the same model."""
    timed = model.clone()
    timed.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, TIMER_KEY)
    wrapper = partial(_timed, current_node(), False, {"side": side})
    timed.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, TIMER_KEY, wrapper)
    return timed


def _timed(
    node: str,
    folded: bool,
    facts: dict[str, str],
    run: WrapperExecutor,
    guider: Any,
    sigmas: Any,
    extra: Any,
    callback: Callable[..., Any] | None,
    *args: Any,
) -> Any:
    """Times each step of the sampler's loop, which starts only after the model is loaded and compiled."""
    device = guider.model_patcher.load_device
    times = [time.perf_counter()]

    def on_step(*state: Any) -> Any:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter())
        return callback(*state) if callback else None

    result = run(guider, sigmas, extra, on_step, *args)
    steps = [end - start for start, end in pairwise(times)]
    if steps:
        # The first step counts as no longer than the second, since weights load during it.
        mean = (min(steps[:2]) + sum(steps[1:])) / len(steps)
        first = f"; the first took {figure(steps[0])} s" if len(steps) > 1 else ""
        status.say(node, f"{figure(mean)} s a step in node {current_node()}{first}.", RESULT, folded=folded)
        status.record(node, "samplers", {"node": current_node(), "step_s": mean, "steps_s": steps, **facts})
    return result


def speed_against_stock(
    reports: Mapping[str, NodeReport], seconds: Mapping[str, float], real_node: Callable[[str], str]
) -> dict[str, Any]:
    """Compares the two sides of Compare with stock, if both have sampled. `real_node` gives the keys of `seconds`."""
    timed = [run for report in reports.values() for run in report.facts.get("samplers", ())]
    samplers = {side: [run for run in timed if run.get("side") == side] for side in SIDES}
    if not all(samplers.values()):
        return {}
    sides = {side: _side(runs, seconds, real_node) for side, runs in samplers.items()}
    ratio = sides[STOCK]["sampling_s"] / sides[WANSPRINT]["sampling_s"]
    slower = ", so it is slower" if round(ratio, 2) < 1 else ""
    text = f"Sampling is {ratio:.2f} times as fast as stock{slower}."
    if any(len(run["steps_s"]) == 1 for runs in samplers.values() for run in runs):
        text += " A sampler has only one step, which may include warming up: compare again for a better figure."
    return {**sides, "times_as_fast": ratio, "text": text}


def _side(
    runs: list[dict[str, Any]], seconds: Mapping[str, float], real_node: Callable[[str], str]
) -> dict[str, float]:
    """Sums one side's times."""
    sampling = sum(run["step_s"] * len(run["steps_s"]) for run in runs)
    nodes = {real_node(run["node"]) for run in runs}
    return {"sampling_s": sampling, "one_off_s": max(0.0, sum(seconds.get(node, 0) for node in nodes) - sampling)}
