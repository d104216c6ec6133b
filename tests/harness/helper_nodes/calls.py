"""Nodes for the tests and benchmarks of the forecast."""

import logging
from typing import Any
from unittest.mock import patch

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from .attention import of_pack, while_sampling


class CountCalls(io.ComfyNode):
    """Logs each prompt that reaches the model's first block, whichever node skips the others."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessCountCalls", inputs=[io.Model.Input("model")], outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        def first_block(call: dict[str, Any], original: dict[str, Any]) -> Any:
            options = call["transformer_options"]
            for side in options["cond_or_uncond"]:
                logging.info("computed side %d at sigma %.4f", side, options["sigmas"].max())
            return original["original_block"](call)

        model = model.clone()
        model.set_model_patch_replace(first_block, "dit", "double_block", 0)
        return io.NodeOutput(model)


class ForcedCalls(io.ComfyNode):
    """The forecast does all its work, but `calls` decides: it has a digit for each step, the number of calls in it."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.String.Input("calls")]
        return io.Schema(node_id="HarnessForcedCalls", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, calls: str) -> io.NodeOutput:
        branches = of_pack("forecast.forecaster").Branches
        check_path = branches._has_left_its_path

        def is_due(own: Any, name: str, _: float) -> bool:
            return int(calls[own.index]) > (name == "difference")

        def unheeded(*arguments: Any) -> bool:
            check_path(*arguments)
            return False

        return io.NodeOutput(
            while_sampling(model, patch.multiple(branches, _is_due=is_due, _has_left_its_path=unheeded))
        )
