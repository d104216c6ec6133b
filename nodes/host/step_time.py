"""Says how long a sampler's steps took, on the last of our nodes before it."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor

from ...wansprint.units import figure
from . import status


def time_steps(
    run: WrapperExecutor, guider: Any, sigmas: Any, extra: Any, callback: Callable[..., Any] | None, *args: Any
) -> Any:
    """Wraps the sampler's loop, which starts when the model is loaded and compiled."""
    model, marks = guider.model_patcher, [time.perf_counter()]

    def on_step(*state: Any) -> Any:
        if model.load_device.type == "cuda":
            torch.cuda.synchronize(model.load_device)
        marks.append(time.perf_counter())
        return callback(*state) if callback else None

    result = run(guider, sigmas, extra, on_step, *args)
    if steps := [end - start for start, end in pairwise(marks)]:
        sampler, usual = status.current_node(), statistics.median(steps[1:] or steps)
        text = f"{figure(usual)} s a step in node {sampler}" + f"; the first took {figure(steps[0])} s" * (
            len(steps) > 1
        )
        status.say(model.notes.last_node, f"{text}.", status.RESULT)
        status.record(model.notes.last_node, "samplers", {"node": sampler, "step_s": usual, "steps_s": steps})
    return result
