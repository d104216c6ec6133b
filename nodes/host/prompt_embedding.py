"""The shell's text embedding, which other nodes call before any sampler has loaded it, as KJNodes' Wan NAG does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...wansprint.load.trip import make_trips
from .linear import Linear
from .runtime import Runtime


class PromptEmbedding(torch.nn.Sequential):
    """Outside a step it uses the file's weights, as a freshly loaded stock model does, whichever branch is loaded."""

    runtime: Runtime
    in_step = False

    @classmethod
    def take_over(cls, net: torch.nn.Module, runtime: Runtime) -> None:
        embedding = net.get_submodule("text_embedding")
        embedding.__class__ = cls
        vars(embedding).update(runtime=runtime)
        net.register_forward_pre_hook(lambda *_: vars(embedding).update(in_step=True))
        net.register_forward_hook(lambda *_: vars(embedding).update(in_step=False), always_call=True)

    def to(self, *_: object, **__: object) -> "PromptEmbedding":
        """It computes where its input is."""
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.in_step:
            return super().forward(x)
        for layer in self:
            if isinstance(layer, Linear):
                trips = [self.runtime.source.trip(f"{layer.name}.{name}", x.dtype) for name in ("weight", "bias")]
                weight, bias = make_trips(trips, x.device, self.runtime.pinned)
                x = F.linear(x, weight.values, bias.values)
            else:
                x = layer(x)
        return x
