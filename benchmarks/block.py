"""One block of the 14B model on the GPU: what each preset buys, and where the time goes."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from harness import random_wan
from harness.one_block import OneBlock
from wansprint.compile.options import PRESETS, Compilation, resolve_options

TOKENS = {"832x480x81": 32_760, "1280x720x81": 75_600}
# A word in a kernel's name, and its kind. The first match counts.
KINDS = {"triton_tem": "products", "triton_": "element-wise", "sdpa": "attention", "flash": "attention"}
KINDS |= {"gemm": "products", "nvjet": "products"}
ROUNDS, CALLS = 3, 5


def milliseconds(run: Callable[[], object]) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        run()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / CALLS


def by_kind(run: Callable[[], object]) -> dict[str, float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(CALLS):
            run()
        torch.cuda.synchronize()
    totals: Counter[str] = Counter()
    for kernel in profiler.key_averages():
        kind = next((kind for word, kind in KINDS.items() if word in kernel.key), "element-wise")
        totals[kind] += kernel.self_device_time_total
    return {kind: round(total / CALLS / 1000, 1) for kind, total in totals.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    args = parser.parse_args()
    block = OneBlock.random(random_wan.FULL, torch.float16, "cuda").quantized()
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    programs = {"eager": block.program(None)}
    for preset in args.presets:
        start = time.perf_counter()
        programs[preset] = block.program(Compilation("aoti", resolve_options(preset, "")))
        print(json.dumps({"preset": preset, "compile_s": round(time.perf_counter() - start, 1)}), flush=True)
    for size, tokens in TOKENS.items():
        inputs = block.inputs(tokens)
        runs = {name: partial(program, block.weights, *inputs) for name, program in programs.items()}
        # In turns, since a card slows down as it warms up.
        rounds = [{name: milliseconds(run) for name, run in runs.items()} for _ in range(ROUNDS)]
        for name, run in runs.items():
            median = round(statistics.median(times[name] for times in rounds), 1)
            print(json.dumps({"size": size, "code": name, "ms": median, **by_kind(run)}), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WANSPRINT_CACHE"] = cache
        main()
