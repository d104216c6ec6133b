"""Wan's patch embedding on the engine."""

import comfy.ops
from torch import Tensor

from ....wansprint.compile.spec import Graph, GraphSpec
from ....wansprint.engine.specs import patch_embed_spec
from ....wansprint.util.torch_code import replaced_in_torch
from ..compat.changes import ClassCode, Snapshot

STOCK = comfy.ops.manual_cast.Conv3d


class PatchEmbed(STOCK):  # type: ignore[misc, valid-type]
    graph: Graph | None = None
    compiled_for: GraphSpec
    snapshot: Snapshot

    def attach(self) -> None:
        self.compiled_for = self._spec()
        self.snapshot = Snapshot(self, ("graph", "forward"))

    def forward(self, video: Tensor) -> Tensor:
        if self.graph is None or self._is_changed():
            return super().forward(video)
        # The model has padded odd sizes already. Of any other input, the convolution would drop the odd edge.
        video = video[..., : video.shape[-2] // 2 * 2, : video.shape[-1] // 2 * 2]
        [tokens] = self.graph({"weight": self.weight, "bias": self.bias}, video.to(self.weight.dtype))
        return tokens.permute(0, 4, 1, 2, 3)

    def _spec(self) -> GraphSpec:
        return patch_embed_spec(len(self.weight), self.weight.shape[1], self.weight.dtype)

    def _is_changed(self) -> bool:
        """A control LoRA gives it more channels. It is too small for the stock code to cost any speed."""
        patches = [*self.snapshot.altered(self), *ClassCode.of(None, STOCK, ["forward"]).replaced]
        patches += [each for each in replaced_in_torch() if "conv" in each.name]
        return bool(patches or self.weight_function or self.bias_function) or self._spec() != self.compiled_for
