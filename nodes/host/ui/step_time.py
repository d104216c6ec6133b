"""Says how long a sampler's steps took: on the last of our nodes before it, and on a Step Timer."""

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ....wansprint.engine.reporter import RESULT
from ....wansprint.util.errors import figure
from ..prompt import current_node
from . import status

TIMER_KEY = "wansprint.timer"
SIDES = ("stock", "wansprint")
STOCK, WANSPRINT = SIDES
BOTH = "both"


def time_steps(run: WrapperExecutor, guider: Any, *args: Any) -> Any:
    reporter = guider.model_patcher.reporter
    return _timed(reporter.node(), reporter.optimize is not None, {}, run, guider, *args)


def with_timer(model: ModelPatcher, side: str) -> ModelPatcher:
    """Returns a clone of any model that times its steps. It replaces an earlier timer on the same model."""
    timed = model.clone()
    timed.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, TIMER_KEY)
    wrapper = partial(_timed, current_node(), False, {"side": side, "timer": current_node()})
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
        mean = fmean(counted(steps))
        first = f"; the first took {figure(steps[0])} s" if len(steps) > 1 else ""
        status.say(node, f"{figure(mean)} s a step in node {current_node()}{first}.", RESULT, folded=folded)
        status.record(node, "samplers", {"node": current_node(), "step_s": mean, "steps_s": steps, **facts})
    return result


def counted(steps: list[float]) -> list[float]:
    """Counts the first step as no longer than the second, since weights load during it."""
    return [min(steps[:2]), *steps[1:]]
