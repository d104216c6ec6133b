"""Sparse self-attention at the 14B model's size, with all its overheads, on the small trained Wan's heads."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from clock import in_turns
from job import SIZES
from trained_lists import DENSITY, HEADS, SPEC, context_of, density, lists_at_density, trained_heads

from harness.environment import use_optional_libraries
from harness.small_wan.scenes import Clip
from wansprint.attention import backends
from wansprint.attention.backends import Backend
from wansprint.attention.choice import guarded
from wansprint.attention.guard import GuardStats
from wansprint.attention.probes import probe
from wansprint.attention.sparse import MARGIN, SparseAttention, choose_lists
from wansprint.kernels.sdpa import attend
from wansprint.util.quality import relative_error


def measure(clip: Clip, qkv: torch.Tensor, backend: Backend, profile: bool) -> dict[str, object]:
    (q, k, v), context, stats, rounding = qkv, context_of(clip), GuardStats(), probe(backend, SPEC).error
    dense = guarded(backend, SPEC, 1.0, GuardStats())
    budget, lists = lists_at_density(qkv, clip, dense, backend.block_rows)
    tolerance = math.hypot(budget / MARGIN, rounding)
    sparse = SparseAttention(backend, replace(dense, tolerance=tolerance, stats=stats), rounding)
    out, flat = sparse(q, k, v, HEADS, context), torch.randn_like(qkv)

    def overheads() -> object:
        exact = dense.exact_rows(q, k, v, HEADS, context, with_lse=True)
        choose_lists(q, k, v, exact, context.layout, backend.block_rows, budget, 0)
        return dense.checked(lambda: out, exact, q, k, v, HEADS, context)

    tolerant = replace(sparse, guard=replace(dense, tolerance=0.1))
    runs: dict[str, Callable[[], object]] = {
        "dense": partial(backend.attend, q, k, v, HEADS),
        "dense, guarded": partial(dense, q, k, v, HEADS, context),
        "sparse": partial(sparse, q, k, v, HEADS, context),
        "its kernel": partial(backend.attend, q, k, v, HEADS, lists=lists),
        "ordering, choosing and the guard": overheads,
        "dense on Gaussian inputs, guarded": partial(dense, flat[0], flat[1], flat[2], HEADS, context),
        "sparse on Gaussian inputs": partial(tolerant, flat[0], flat[1], flat[2], HEADS, context),
    }
    if probe(backends.KITCHEN_SPARSE, SPEC).failure is None:
        from comfy_kitchen import sol_attn

        runs["sol_attn"] = partial(sol_attn, *qkv.unflatten(2, (HEADS, -1)).split(1), topk_ratio=DENSITY)
    times = in_turns(runs, calls=200_000 // len(q))
    if profile:
        with torch.profiler.profile() as profiler:
            runs["sparse"]()
        kernels = [each for each in profiler.key_averages() if each.device_type.name == "CUDA"]
        print(f"{sum(each.device_time_total for each in kernels) / 1000:7.3f} ms in all")
        for each in sorted(kernels, key=lambda each: -each.device_time_total)[:20]:
            print(f"{each.device_time_total / 1000:7.3f} ms {each.count:3} {each.key[:100]}")
    whole = [
        relative_error(*pair) for pair in zip(out.split(128, 1), attend(q, k, v, HEADS).split(128, 1), strict=True)
    ]
    return {
        "density": round(density(lists), 3),
        "tolerance": round(tolerance, 3),
        "ms": times,
        "dense over sparse": round(times["dense"] / times["sparse"], 2),
        "worst error on the sample": round(stats.worst, 3),
        "median and worst on all rows": [round(sorted(whole)[place], 3) for place in (HEADS // 2, -1)],
        "recomputed": stats.recomputed,
    }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=["HOPPER", "ALL_INT8"], help="by their names in backends.py")
    parser.add_argument("--profile", action="store_true", help="also the time of each CUDA kernel")
    args = parser.parse_args()
    use_optional_libraries()
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    for size, sides in SIZES.items():
        qkv = trained_heads(Clip(*sides))
        for name in args.kernels:
            failure = probe(getattr(backends, name), SPEC).failure
            figures = (
                {"failure": failure} if failure else measure(Clip(*sides), qkv, getattr(backends, name), args.profile)
            )
            print(json.dumps({"size": size, "kernel": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
