"""The smallest kernel, to see whether Triton can build and launch one."""

import torch
import triton
import triton.language as tl

from ...launch import Launch

SIZE = tl.constexpr(128)


def doubles(device: torch.device) -> bool:
    values = torch.arange(SIZE.value, dtype=torch.float32)
    result = values.to(device)
    Launch(_double, (1,), (result,), {}).run(device)
    return torch.equal(result.cpu(), 2 * values)


@triton.jit
def _double(values: tl.tensor) -> None:
    places = values + tl.arange(0, SIZE)
    tl.store(places, 2 * tl.load(places))
