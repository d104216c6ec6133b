"""Finds the jobs in a prompt that are long enough for the forecast, so that Speed up can point it out."""

from collections.abc import Sequence

from ...wansprint.forecast.plan import SHORT_JOB_STEPS
from .prompt import ANY_TYPE
from .wiring import Wiring


def long_job_notes(wiring: Wiring, samplers: Sequence[str]) -> list[str]:
    """Returns a note if one of these samplers or schedulers runs many steps, and has no forecast yet."""
    forecasting = (
        node
        for node, entry in wiring.prompt.items()
        if wiring.kind(node) == "WanSprintForecast" or entry["inputs"].get("quality") == "fastest"
    )
    has_forecast = wiring.from_ancestors(dict.fromkeys(forecasting, 1), ("MODEL", *ANY_TYPE))
    for node in samplers:
        steps, start, end = (_number(wiring, node, name) for name in ("steps", "start_at_step", "end_at_step"))
        if steps and not has_forecast[node] and min(steps, end or steps) - (start or 0) > SHORT_JOB_STEPS:
            return [
                f"This job has {steps} steps. With the quality fastest, Optimize calls the model about half as often, "
                "and the video changes a little more."
            ]
    return []


def _number(wiring: Wiring, node: str, name: str) -> int | None:
    value = _value(wiring, node, name)
    return value if isinstance(value, int) else None


def _value(wiring: Wiring, node: str, name: str) -> object:
    """Returns an input's value. The official templates send it through primitives and a switch."""
    while name in wiring.inputs[node]:
        node = wiring.inputs[node][name][0]
        name = "value"
        if wiring.kind(node) == "ComfySwitchNode":
            name = "on_true" if _value(wiring, node, "switch") else "on_false"
    return wiring.prompt[node]["inputs"].get(name)
