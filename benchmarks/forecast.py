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

from forecast_curves import EASYCACHE, FEWER_STEPS, FORECAST, MODELS, MULTISTEP, SAMPLERS, plot
from picture import GPU_FLAGS, NO_TF32, ON_GPU
from runs import Run, report

from harness.server import Server, with_optional_libraries
from harness.small_wan.files import TEXT_TO_VIDEO, write_files, write_text_to_video
from harness.small_wan.scenes import CPU_CLIP, GPU_CLIP, STYLES, Scene
from harness.small_wan.yardstick import JOBS, REFERENCE, SCHEDULES, Setting, measure

TOLERANCES = (0.025, 0.05, 0.1, 0.0, 0.4)
THRESHOLDS = (0.1, 0.2, 0.4, 0.8, 1.6)
STEPS = (8, 10, 12, 14)


def settings_for(sampler: str) -> dict[str, Setting]:
    whole = replace(REFERENCE, **SCHEDULES["20 steps"], sampler=sampler)
    settings = {f"{FORECAST}, {each or 'default'}": replace(whole, forecast=each) for each in TOLERANCES}
    if sampler == SAMPLERS[0]:
        settings["fastest with every call"] = sparse = replace(JOBS["fastest"], **SCHEDULES["20 steps"])
        settings["fastest"] = replace(sparse, quality="fastest", attention=None)
    settings |= {f"{EASYCACHE}, {each}": replace(whole, easycache=each) for each in THRESHOLDS}
    for other, steps in itertools.product(dict.fromkeys([sampler, *MULTISTEP]), STEPS):
        settings[f"{FEWER_STEPS}, {other}, {steps}"] = replace(whole, sampler=other, steps=steps)
    return settings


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
