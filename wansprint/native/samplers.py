"""The samplers and the schedule of ComfyUI's official Wan workflows: `euler`, `uni_pc` and `simple`."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

Denoise = Callable[[Tensor, int], Tensor]
"""Predicts the clean latents from those at the start of a step, whose number it gets."""

TIMESTEPS = 1000
UNI_PC_ORDER = 3
# UniPC works on the logarithm of sigma, so it stops here and not at 0.
UNI_PC_END = 0.001


def schedule(sampler: str, steps: int, shift: float) -> list[float]:
    """Returns the sigma before each step, and 0. UniPC gets the schedule of one more step, without its last sigma."""
    stride = TIMESTEPS / (steps + 1 if sampler == "uni_pc" else steps)
    times = torch.tensor([TIMESTEPS - int(step * stride) for step in range(steps)]) / TIMESTEPS
    return [*(shift * times / (1 + (shift - 1) * times)).tolist(), 0.0]


def euler(denoise: Denoise, x: Tensor, sigmas: Sequence[float]) -> Tensor:
    for step, (sigma, following) in enumerate(pairwise(sigmas)):
        x = x + (x - denoise(x, step)) / sigma * (following - sigma)
    return x


def uni_pc(denoise: Denoise, x: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Runs UniPC (Zhao et al., 2023) on predictions of the data, with B(h) = h. It calls the model once a step."""
    steps = len(sigmas) - 1
    times = [-math.log(sigma or UNI_PC_END) for sigma in sigmas]
    earlier = [(times[0], denoise(x, 0))]
    for step, time in enumerate(times[1:], 1):
        order = max(1, min(UNI_PC_ORDER, steps - 1, steps + 1 - step))
        (start, newest), *older = earlier[:order]
        h = time - start
        first_order = math.exp(-h) * x - math.expm1(-h) * newest
        nodes = [(then - start) / h for then, _ in older]
        slopes = [(clean - newest) / node for (_, clean), node in zip(older, nodes, strict=True)]
        x = first_order + h * _weighted_sum(slopes, nodes, h)
        if step < steps:
            clean = denoise(x, step)
            x = first_order + h * _weighted_sum([*slopes, clean - newest], [*nodes, 1.0], h)
            earlier = [(time, clean), *earlier[: UNI_PC_ORDER - 1]]
    return x if sigmas[-1] else x / (1 - UNI_PC_END)


def _weighted_sum(slopes: Sequence[Tensor], nodes: Sequence[float], h: float) -> Tensor | float:
    """Sums the slopes with the weights that integrate a polynomial through them exactly. A single one gets a half."""
    if len(slopes) < 2:
        return slopes[0] / 2 if slopes else 0.0
    moments = []
    phi = math.expm1(-h) / -h
    for power in range(1, len(nodes) + 1):
        phi = (phi - 1 / math.factorial(power)) / -h
        moments.append(math.factorial(power) * phi)
    powers = torch.linalg.vander(torch.tensor(nodes, dtype=torch.float64)).T
    weights = torch.linalg.solve(powers, torch.tensor(moments, dtype=torch.float64)).tolist()
    return sum(weight * slope for weight, slope in zip(weights, slopes, strict=True))


SAMPLERS = {"euler": euler, "uni_pc": uni_pc}
