"""The picture against the number of calls, from a saved run of `forecast.py`: as a table, and drawn."""

import itertools
from pathlib import Path

import numpy
from runs import Row, Run

MODELS = {"text": "Text-to-video", "plain": "Image-to-video"}
SAMPLERS = ("euler", "dpmpp_2m")
"""The template's, and the one that is best in few steps against its own 20."""
MULTISTEP = ("dpmpp_2m", "uni_pc")
"""The best in few steps. res_multistep equals the first, and ipndm is worse."""
FORECAST, EASYCACHE, FEWER_STEPS = "Forecast", "EasyCache", "Fewer steps"

Curve = list[tuple[float, float]]
"""Holds the calls and the PSNR of each setting, from the fewest calls."""


def curve(rows: dict[str, Row], start: str) -> Curve:
    """Returns the points of the rows whose names have this start."""
    points = sorted((row["calls"], row["psnr"]) for name, row in rows.items() if name.startswith(f"{start}, "))
    if not points:
        raise KeyError(start)
    return points


def fewer_steps(rows: dict[str, Row], job: str) -> Curve:
    """Returns the best sampler's picture at each number of steps at which a multistep one was measured."""
    best = dict(curve(rows, f"{job}, {FEWER_STEPS}"))
    return [(calls, best[calls]) for calls, _ in curve(rows, f"{job}, {FEWER_STEPS}, {MULTISTEP[0]}")]


def psnr_at(points: Curve, calls: float) -> float:
    counts, psnrs = zip(*points, strict=True)
    return float(numpy.interp(calls, counts, psnrs))


def table(rows: dict[str, Row]) -> list[list[str]]:
    """Holds the default against the other two at the same number of calls."""
    cells = [["Job", "Calls", FORECAST, EASYCACHE, FEWER_STEPS]]
    for sampler, model in itertools.product(SAMPLERS, MODELS):
        job = f"{model}, {sampler}"
        ours = rows[f"{job}, {FORECAST}, default"]
        others = (psnr_at(each, ours["calls"]) for each in (curve(rows, f"{job}, {EASYCACHE}"), fewer_steps(rows, job)))
        cells.append(
            [f"{MODELS[model]}, `{sampler}`", *(f"{each:.1f}" for each in (ours["calls"], ours["psnr"], *others))]
        )
    return cells


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    picture = Figure((9, 6), 100, layout="constrained")
    panels = picture.subplots(len(SAMPLERS), len(MODELS), sharex=True, sharey=True)
    for axes, (sampler, model) in zip(panels.flat, itertools.product(SAMPLERS, MODELS), strict=True):
        job = f"{model}, {sampler}"
        for label, colour, points in (
            ("WanSprint Forecast", "#3b7fb8", curve(run.rows, f"{job}, {FORECAST}")),
            (EASYCACHE, "#d9742b", curve(run.rows, f"{job}, {EASYCACHE}")),
            (f"{FEWER_STEPS}, on the best sampler", "#777777", fewer_steps(run.rows, job)),
        ):
            axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label, markersize=4)
        default = run.rows[f"{job}, {FORECAST}, default"]
        axes.plot(
            default["calls"], default["psnr"], "o", color="#222222", fillstyle="none", markersize=11, label="Default"
        )
        axes.set(title=f"{MODELS[model]}, {sampler}", xticks=range(16, 33, 4))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    picture.supxlabel("Calls computed, of 40")
    picture.supylabel("PSNR against all 40, dB")
    picture.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    picture.savefig(path)
