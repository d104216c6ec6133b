"""Puts the engine's forecast between a sampler and its calls of the model, and reports on it."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import comfy.samplers
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper
from torch import Tensor

from ....wansprint.engine.reporter import RESULT, Topic
from ....wansprint.forecast.forecaster import NOT_ONE_CALL, Forecaster
from ....wansprint.forecast.plan import SHORT_JOB, ForecastStats, why_not_this_schedule
from ..prompt import current_node
from ..ui import status
from ..ui.node_reporter import NodeReporter

Conds = Sequence[Sequence[Mapping[str, Any]] | None]
"""The conditions of the positive and of the negative prompt."""

# Nodes that skip calls or blocks go by these words in their options, their wrappers' keys and their modules.
OTHER_CACHES = re.compile(r"(easy|lazy|tea|mag|fb|block|faster|sea|di)_?cache|cache_?dit|taylor|spectrum", re.I)
# UniPC converts its sigmas there and back, and SDE samplers start just under 1.
SIGMA_ROUNDING = 1e-3


def sample_with_forecast(run: WrapperExecutor, guider: Any, sigmas: Tensor, extra: dict[str, Any], *args: Any) -> Any:
    """Wraps the sampler's loop. ComfyUI has copied the options for this sampling, so nothing outlives it."""
    model = guider.model_patcher
    options = extra["model_options"]
    schedule = sigmas.tolist()
    stats = ForecastStats(obstacle=why_not_this_schedule(schedule) or _why_not_these_nodes(guider, options))
    if stats.obstacle:
        wrapper = partial(_computed, stats)
    else:
        wrapper = partial(_forecast, Forecaster(model.recipe.forecast, schedule, stats), guider)
    add_wrapper(WrappersMP.CALC_COND_BATCH, wrapper, options, is_model_options=True)
    result = run(guider, sigmas, extra, *args)
    _report(model.reporter, stats)
    return result


def _why_not_these_nodes(guider: Any, options: Mapping[str, Any]) -> str | None:
    transformer_options = options["transformer_options"]
    wrappers = transformer_options.get("wrappers", {}).values()
    around_the_model = getattr(options.get("model_function_wrapper"), "__module__", "")
    for name in (*transformer_options, *(key for by_key in wrappers for key in by_key), around_the_model):
        found = OTHER_CACHES.search(str(name))
        if found:
            return f"another node's cache ({found[0]}) skips steps instead"
    is_usual_guider = type(guider).predict_noise is comfy.samplers.CFGGuider.predict_noise
    if not is_usual_guider or "sampler_calc_cond_batch_function" in options:
        return "another node decides how the prompts guide the model"
    for cond in (cond for side in guider.conds.values() for cond in side or ()):
        hooks = cond["hooks"].hooks if cond.get("hooks") else ()
        if cond.get("control") or any(hook.hook_keyframe.keyframes for hook in hooks):
            return "a hook LoRA's keyframes or a ControlNet may change the model between steps"
    return None


def _computed(stats: ForecastStats, run: WrapperExecutor, model: Any, conds: Conds, *args: Any) -> list[Tensor]:
    for _ in filter(None, conds):
        stats.count(is_computed=True)
    return run(model, conds, *args)


def _forecast(
    forecaster: Forecaster,
    guider: Any,
    run: WrapperExecutor,
    model: Any,
    conds: Conds,
    x: Tensor,
    timestep: Tensor,
    options: Mapping[str, Any],
) -> list[Tensor]:
    """Wraps the calls for one context window in one step. It returns each prompt's denoised latents."""
    sigma = float(timestep.max())
    index = min(range(len(forecaster.sigmas) - 1), key=lambda each: abs(forecaster.sigmas[each] - sigma))
    if len(conds) != 2 or not conds[0]:
        forecaster.start_over("another node, such as Skip Layer Guidance, makes calls of its own")
        return _computed(forecaster.stats, run, model, conds, x, timestep, options)
    if timestep.min() != sigma or not math.isclose(forecaster.sigmas[index], sigma, rel_tol=SIGMA_ROUNDING):
        forecaster.start_over(NOT_ONE_CALL)
        return _computed(forecaster.stats, run, model, conds, x, timestep, options)

    branches = forecaster.begin(_key(conds, x, timestep, options), index, x, guider.cfg if conds[1] else None)
    is_computed = branches.computes_positive, branches.computes_negative
    wanted = [side if computes else None for side, computes in zip(conds, is_computed, strict=True)]
    denoised = list(run(model, wanted, x, timestep, options)) if any(wanted) else [x.new_zeros(x.shape) for _ in conds]
    for side, velocity_for_sampler in enumerate((branches.positive, branches.negative)):
        if conds[side]:
            computed = (x - denoised[side]) / sigma if wanted[side] else None
            velocity = velocity_for_sampler(computed)
            if velocity is not computed:
                denoised[side] = x - sigma * velocity
    return denoised


def _key(conds: Conds, x: Tensor, timestep: Tensor, options: Mapping[str, Any]) -> Hashable:
    """Returns the window and the conditions that apply now. Areas blend with fixed weights, so they need no more."""
    window = options["transformer_options"].get("context_window")
    active = (
        (side, cond["uuid"])
        for side in range(len(conds))
        for cond in conds[side] or ()
        if comfy.samplers.get_area_and_mult(cond, x, timestep)
    )
    return tuple(window.index_list) if window else None, tuple(active)


def _report(reporter: NodeReporter, stats: ForecastStats) -> None:
    """Says why a sampler was left alone, or else sums up all samplers of the node in one line."""
    node = reporter.node(Topic.FORECAST)
    reporter.record(Topic.FORECAST, "forecasts", {"sampler": current_node(), **stats.as_dict()})
    if stats.left_alone:
        (reporter.say if stats.left_alone == SHORT_JOB else reporter.show)(Topic.FORECAST, stats.describe())
    samplers = status.report_of(node).facts["forecasts"]
    total = ForecastStats(
        sum(each["calls"] for each in samplers),
        sum(each["computed"] for each in samplers),
        max(each["worst_error"] for each in samplers),
    )
    if total.computed < total.calls or not stats.left_alone:
        status.say(node, total.describe(), RESULT, key="forecast", folded=reporter.is_optimize(node))
