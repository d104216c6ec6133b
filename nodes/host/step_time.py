"""Says how long a sampler's steps took: on the last of our nodes before it, and on a Step Timer."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP

from ...wansprint.units import figure
from . import status

TIMER_KEY = "wansprint.timer"


def time_steps(run: WrapperExecutor, guider: Any, *args: Any) -> Any:
    return _timed(guider.model_patcher.notes.last_node, {}, run, guider, *args)


def with_timer(model: ModelPatcher, side: str) -> ModelPatcher:
    """A clone of any model. Of several timers on the way to a sampler, the last one counts."""
    timed = model.clone()
    timed.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, TIMER_KEY)
    wrapper = partial(_timed, status.current_node(), {"side": side})
    timed.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, TIMER_KEY, wrapper)
    return timed


def _timed(
    node: str,
    facts: dict[str, str],
    run: WrapperExecutor,
    guider: Any,
    sigmas: Any,
    extra: Any,
    callback: Callable[..., Any] | None,
    *args: Any,
) -> Any:
    """Wraps the sampler's loop, which starts when the model is loaded and compiled."""
    device, marks = guider.model_patcher.load_device, [time.perf_counter()]

    def on_step(*state: Any) -> Any:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())
        return callback(*state) if callback else None

    result = run(guider, sigmas, extra, on_step, *args)
    if steps := [end - start for start, end in pairwise(marks)]:
        sampler, usual = status.current_node(), statistics.median(steps[1:] or steps)
        first = f"; the first took {figure(steps[0])} s" * (len(steps) > 1)
        status.say(node, f"{figure(usual)} s a step in node {sampler}{first}.", status.RESULT)
        status.record(node, "samplers", {"node": sampler, "step_s": usual, "steps_s": steps, **facts})
    return result
