"""The picture against the number of calls: the forecast, EasyCache and fewer steps, on two small trained Wans.

The job has 20 steps at cfg 3.5 on two experts. Each video is held against the 20 steps of the same sampler on stock.
`--plot` draws a saved run, and needs no GPU.
"""

import argparse
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from picture import GPU_FLAGS, NO_TF32, ON_GPU
from runs import Row, Run, report

from harness.server import Server, with_optional_libraries
from harness.small_wan.files import TEXT_TO_VIDEO, write_files, write_text_to_video
from harness.small_wan.scenes import CPU_CLIP, GPU_CLIP, STYLES, Scene
from harness.small_wan.yardstick import JOBS, REFERENCE, SCHEDULES, Setting, measure

MODELS = {TEXT_TO_VIDEO: "Text to video", "plain": "Image to video"}
SAMPLERS = ("euler", "dpmpp_2m")
"""The template's, and the one that is best in few steps against its own 20."""
MULTISTEP = ("dpmpp_2m", "uni_pc")
"""The best in few steps. res_multistep equals the first, and ipndm is worse."""
FORECAST, EASYCACHE, FEWER_STEPS = "Forecast", "EasyCache", "Fewer steps"
TOLERANCES = (0.05, 0.1, 0.2, 0.0, 0.6)
THRESHOLDS = (0.1, 0.2, 0.4, 0.8, 1.6)
STEPS = (8, 10, 12, 14)

Curve = list[tuple[float, float]]
"""Holds the calls and the PSNR of each setting, from the fewest calls."""


def settings_for(sampler: str) -> dict[str, Setting]:
    whole = replace(REFERENCE, **SCHEDULES["20 steps"], sampler=sampler)
    settings = {f"{FORECAST}, {each or 'default'}": replace(whole, forecast=each) for each in TOLERANCES}
    if sampler == SAMPLERS[0]:
        settings["fastest"] = replace(JOBS["fastest"], **SCHEDULES["20 steps"])
        settings["fastest with every call"] = replace(settings["fastest"], quality="balanced", attention="sparse")
    settings |= {f"{EASYCACHE}, {each}": replace(whole, easycache=each) for each in THRESHOLDS}
    for other, steps in itertools.product(dict.fromkeys([sampler, *MULTISTEP]), STEPS):
        settings[f"{FEWER_STEPS}, {other}, {steps}"] = replace(whole, sampler=other, steps=steps)
    return settings


def curve(rows: dict[str, Row], start: str) -> Curve:
    """Returns the points of the rows whose names have this start."""
    points = sorted((row["calls"], row["psnr"]) for name, row in rows.items() if name.startswith(f"{start}, "))
    if not points:
        raise KeyError(start)
    return points


def fewer_steps(rows: dict[str, Row], job: str) -> Curve:
    """Returns the best sampler's picture at each number of steps."""
    return sorted(dict(curve(rows, f"{job}, {FEWER_STEPS}")).items())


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
        axes.set(title=f"{MODELS[model]}, {sampler}", xlim=(12, 32))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    picture.supxlabel("Calls computed, of 40")
    picture.supylabel("PSNR against all 40, dB")
    picture.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    picture.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text-to-video", type=Path, help="a folder that `scripts/train --design text` has written")
    parser.add_argument("--scenes", type=int, default=2, help="of each style, for the text-to-video Wan")
    parser.add_argument("--only", default="", metavar="TEXT", help="measure the settings with this in their name")
    parser.add_argument("--plot", nargs=2, type=Path, metavar=("RUN", "PNG"))
    args = parser.parse_args()
    if args.plot:
        plot(Run.load(args.plot[0]), args.plot[1])
        return
    clip = GPU_CLIP if ON_GPU else CPU_CLIP
    scenes = {"plain": [Scene(seed, clip) for seed in range(2)]}
    shards = 2 if ON_GPU else 1  # The CPU limits a server there, so two share each job's settings.
    jobs = list(itertools.product(MODELS if args.text_to_video else scenes, SAMPLERS, range(shards)))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(jobs) if ON_GPU else 1) as threads:
        models = Path(folder, "models")
        write_files(models)
        if args.text_to_video:
            write_text_to_video(models, args.text_to_video)
            scenes[TEXT_TO_VIDEO] = [Scene(seed, clip, style) for seed, style in enumerate([*STYLES] * args.scenes)]

        def on_own_server(model: str, sampler: str, shard: int) -> None:
            reference = replace(REFERENCE, **SCHEDULES["20 steps"], sampler=sampler)
            # ComfyUI's usual cache would keep every prompt's frames, in each of the servers.
            flags = ["--cache-classic", *(GPU_FLAGS if ON_GPU else ["--cpu"])]
            base = Path(folder, f"{model}-{sampler}-{shard}")
            with Server(base, models, flags, with_optional_libraries() | NO_TF32) as server:
                for name, setting in list(settings_for(sampler).items())[shard::shards]:
                    if args.only in name:
                        cases = [(model, scene) for scene in scenes[model]]
                        figures = measure(server, replace(setting, counts_calls=True), cases, reference)
                        facts = {"calls": figures.calls, "psnr": figures.psnr, "skipped": figures.skipped}
                        report(f"{model}, {sampler}, {name}", **facts)

        list(threads.map(on_own_server, *zip(*jobs, strict=True)))


if __name__ == "__main__":
    main()
