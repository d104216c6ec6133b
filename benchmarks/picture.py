"""PSNR and SSIM of every setting against stock in 16 bits, on the small trained Wan and its variant with outliers.

Prints one JSON line for each figure as it comes, then the table. It runs on the GPU if there is one.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import torch

from harness.client import PromptError
from harness.server import Server, with_optional_libraries
from harness.small_wan.files import VARIANTS, write_files
from harness.small_wan.scenes import CPU_CLIP, GPU_CLIP, Scene
from harness.small_wan.yardstick import JOBS, REFERENCE, SETTINGS, Figures, measure

# On a GPU ComfyUI decodes in bf16, and torch rounds fp32 convolutions to TF32. Either would hide the smaller losses.
GPU_FLAGS = ["--fp32-vae", "--use-pytorch-cross-attention"]
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}


def measure_variant(server: Server, variant: str, args: argparse.Namespace, scenes: list[Scene]) -> dict[str, Figures]:
    def printed(name: str, figures: Figures) -> Figures:
        print(
            json.dumps({"variant": variant, "setting": name, "psnr": round(figures.psnr, 2), **asdict(figures)}),
            flush=True,
        )
        return figures

    reference, rows = replace(REFERENCE, lora=args.lora), {}
    cases = [(variant, scene) for scene in scenes]
    with server:
        printed("Stock against the true scenes", measure(server, reference, cases, None))
        for name in args.settings:
            try:
                rows[name] = printed(
                    name, measure(server, replace((SETTINGS | JOBS)[name], lora=args.lora), cases, reference)
                )
            except PromptError as error:  # such as a kernel for another card
                print(json.dumps({"variant": variant, "setting": name, "error": str(error)}), flush=True)
    return rows


def cell(figures: Figures | None) -> str:
    if figures is None:
        return "not run | "
    return (
        f"{figures.psnr:.1f}" + f" ({figures.fell_back:.0%})" * (figures.fell_back > 0.005) + f" | {figures.ssim:.5f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS | JOBS, default=list(SETTINGS), metavar="NAME")
    parser.add_argument("--jobs", dest="settings", action="store_const", const=list(JOBS), help="the README's rows")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--scenes", type=int, default=8)
    parser.add_argument("--no-lora", dest="lora", action="store_const", const=0.0, default=1.0)
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    scenes = [Scene(seed, GPU_CLIP if on_gpu else CPU_CLIP) for seed in range(args.scenes)]
    print(torch.cuda.get_device_name() if on_gpu else "CPU", "torch", torch.__version__, scenes[0].clip, flush=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(VARIANTS) if on_gpu else 1) as threads:
        write_files(models := Path(folder, "models"))

        def on_own_server(variant: str) -> dict[str, Figures]:
            flags = GPU_FLAGS if on_gpu else ["--cpu"]
            server = Server(Path(folder, variant), models, flags, with_optional_libraries() | NO_TF32)
            return measure_variant(server, variant, args, scenes)

        columns = list(threads.map(on_own_server, args.variants))
    print("\nIn brackets: the share of heads that the guard computed again.\n")
    print(
        "| |" + "".join(f" {variant}, dB | SSIM |" for variant in args.variants) + "\n|---|" + "---|---|" * len(columns)
    )
    for name in args.settings:
        print(f"| {name} | {' | '.join(cell(column.get(name)) for column in columns)} |")


if __name__ == "__main__":
    main()
