"""Runs a narrow VAE with random weights both ways: on the host's code, as it is now, and on ours.

It finds what looking at a VAE cannot: a patch deep inside the host or in torch, or a release that computes otherwise.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..engine.reporter import Reporter
from ..util.errors import first_line
from ..util.quality import relative_error
from ..util.switches import torch_defaults
from ..util.torch_code import noting_replaced
from .layers import Layer
from .run import VaeRun

WIDTH, TOLERANCE = 8, 1e-3
# In fp32, torch's switches would let a CPU round matmuls to bf16.
DTYPE, CPU = torch.float64, torch.device("cpu")
PIXELS, LATENTS = (5, 32, 32), (2, 2, 2)
"""Frames, height and width."""


@torch_defaults()
def randomized(vae: nn.Module) -> nn.Module:
    """Gives weights to a VAE that was built on the meta device. torch's own random numbers are left alone."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, like in vae.state_dict().items():
        values = torch.randn(like.shape, generator=generator, dtype=DTYPE)
        tensors[name] = 1 + values / 4 if name.endswith("gamma") else values / max(4, like[0].numel()) ** 0.5
    vae.load_state_dict(tensors, assign=True)
    return vae.eval()


@torch_defaults()
@torch.no_grad()
def disagreement(stock: Callable[[Tensor], Tensor], layers: list[Layer], shape: tuple[int, ...]) -> str | None:
    """`stock` takes a video [1, *shape], channels first. Of our result, as many channels count as it gives."""
    video = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0), dtype=DTYPE) / 4
    try:
        with noting_replaced() as called:
            expected = stock(video)
        ours = VaeRun(layers, CPU, DTYPE)(video.movedim(1, -1), CPU, DTYPE, Reporter(), "Checking").videos
        error = relative_error(ours.movedim(-1, 1)[:, : expected.shape[1]], expected)
    except Exception as failure:  # code that we do not know may raise anything
        return f"the self-check failed ({first_line(failure).rstrip('.')})"
    if called:
        return f"torch's {called[0].name} is replaced"
    return None if error < TOLERANCE else f"in the self-check, its code and WanSprint's differ by {error:.2g}"
