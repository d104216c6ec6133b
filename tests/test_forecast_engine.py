"""The forecast's decisions, on velocities that are known functions of sigma."""

import gc
import math
import weakref

import pytest
import torch

from wansprint.engine.recipe import forecast_tolerance
from wansprint.forecast.forecaster import Forecaster
from wansprint.forecast.plan import DEFAULT_TOLERANCE, ForecastPlan, ForecastStats, why_not_this_schedule
from wansprint.forecast.track import NoiseStep
from wansprint.util.errors import WanSprintError
from wansprint.util.quality import relative_error

SIGMAS = [5 * t / (1 + 4 * t) for t in torch.linspace(1, 0, 31).tolist()]
NOISE, A, B, C = torch.randn(4, 1, 4, 2, 8, 8, generator=torch.Generator().manual_seed(0))
CFG = 3.5


def wave(frequency):
    return lambda sigma: A + 0.5 * B * math.sin(frequency * sigma)


def solve(positive, difference=lambda _: C, tolerance=DEFAULT_TOLERANCE, x=NOISE):
    """Takes Euler steps. It returns the result, each step's number of calls, and the stats."""
    forecaster, calls = Forecaster(ForecastPlan(tolerance), SIGMAS, ForecastStats()), []
    for index, sigma in enumerate(SIGMAS[:-1]):
        branches = forecaster.begin("video", index, x, CFG)
        first = branches.positive(positive(sigma) if branches.computes_positive else None)
        second = branches.negative(positive(sigma) + difference(sigma) if branches.computes_negative else None)
        x = x + (SIGMAS[index + 1] - sigma) * torch.lerp(second, first, CFG)
        calls.append(branches.computes_positive + branches.computes_negative)
    return x, calls, forecaster.stats


def test_a_straight_line_takes_few_calls_and_the_first_and_last_are_computed():
    def line(sigma):
        return A + sigma * B

    x, calls, stats = solve(line)
    assert calls[:2] == [2, 2] and calls[-1] == 2
    assert (stats.computed, stats.calls) == (sum(calls), 60) and sum(calls) <= 14
    assert relative_error(x, solve(line, tolerance=-1)[0]) < 1e-3


def test_a_rougher_path_and_a_smaller_tolerance_get_more_calls():
    by_roughness = [solve(wave(frequency))[2] for frequency in (1, 8, 40)]
    assert by_roughness[0].computed < by_roughness[1].computed < by_roughness[2].computed
    assert by_roughness[0].worst_error < by_roughness[1].worst_error
    exact = solve(wave(8), tolerance=-1)[0]
    errors = [relative_error(solve(wave(8), tolerance=each)[0], exact) for each in (0.01, 0.1, 1)]
    assert errors[0] < errors[1] < errors[2]


def test_the_budget_is_tighter_at_the_noisy_start():
    assert NoiseStep(0.99, 0.97).weight > 5 * NoiseStep(0.7, 0.68).weight


def test_the_negative_prompt_is_called_less_often_where_its_difference_changes_less():
    _, calls, _ = solve(wave(8), tolerance=0.003)
    assert calls.count(1) > calls.count(2)
    _, calls, _ = solve(wave(8), lambda sigma: C * math.sin(8 * sigma), tolerance=0.003)
    assert calls.count(1) < calls.count(2)


def test_the_roughest_batch_entry_decides_and_no_entry_takes_anothers_values():
    calm, rough = wave(1), wave(20)
    x, calls, _ = solve(lambda sigma: torch.cat([100 * calm(sigma), rough(sigma)]), x=torch.cat([NOISE, NOISE]))
    alone, calls_alone, _ = solve(rough)
    assert calls == calls_alone
    assert relative_error(x[1:], alone) < 1e-6


def test_a_result_that_is_not_finite_is_never_forecast():
    assert set(solve(lambda _: A * math.nan)[1]) == {2}


def test_its_tensors_are_freed_with_it_and_without_a_garbage_collection():
    forecaster = Forecaster(ForecastPlan(), SIGMAS, ForecastStats())
    gc.disable()
    try:
        held = weakref.ref(forecaster.begin("video", 1, NOISE, None))
        window = weakref.ref(forecaster.begin("a window that moves on", 0, NOISE, None))
        forecaster.begin("video", 2, NOISE, None)
        assert window() is None
        del forecaster
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("sigmas", "cause"),
    [
        (SIGMAS[:9], "8 steps"),
        ([*SIGMAS[:5], *SIGMAS[4:]], "fall"),
        ([*SIGMAS[:9], *SIGMAS[4:]], "fall"),
        ([14 * sigma for sigma in SIGMAS], "from 1"),
    ],
    ids=["short", "repeating", "rising", "not a flow"],
)
def test_schedules_that_are_left_alone(sigmas, cause):
    assert cause in why_not_this_schedule(sigmas)
    assert why_not_this_schedule(SIGMAS[:10]) is None


def test_the_setting_as_programs_give_it():
    assert {forecast_tolerance(value) for value in (True, "auto", 0, 0.0)} == {DEFAULT_TOLERANCE}
    assert [forecast_tolerance(value) for value in (None, False, "none", 0.3)] == [None, None, None, 0.3]
    for value in (-0.1, 2, math.nan, "fast", [0.1]):
        with pytest.raises(WanSprintError, match="from 0 to 1"):
            forecast_tolerance(value)
