"""Nodes that stand in for a card with NVFP4."""

import sys
from typing import Any
from unittest.mock import patch

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from .attention import _of_pack


class MultiplyAsInFile(io.ComfyNode):
    """The loader's layers quantize their inputs, as they do on a card that has the file's format."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="HarnessMultiplyAsInFile", inputs=[io.Model.Input("model")], outputs=[io.Model.Output()]
        )

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        for module in model.model.modules():
            if getattr(module, "layout_type", None):
                module._full_precision_mm = False
        return io.NodeOutput(model)


class QuantizeWithFastNvfp4(io.ComfyNode):
    """WanSprint Quantize in `auto`, with timings in which NVFP4 is so fast that it counts even in a narrow block."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model")]
        return io.Schema(node_id="HarnessQuantizeWithFastNvfp4", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        def seconds(kernels: Any, *_: object) -> dict[str, float]:
            return {kernel.name: 0.002 if kernel.format == "nvfp4" else 0.02 for kernel in kernels}

        recipe = next(module for path, module in list(sys.modules.items()) if path.endswith(".nodes.host.recipe"))
        with patch.object(_of_pack("weights.matmul_choice"), "matmul_seconds", seconds):
            return io.NodeOutput(recipe.quantize(model, "auto", ""))
