from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..wansprint.quantize.choice import FORMATS
from .base import CATEGORY, RecipeNode
from .host import steps


class Quantize(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintQuantize",
            display_name="WanSprint Quantize",
            category=CATEGORY,
            description="Runs a Wan model's blocks with FP8 or INT8 weights and activations, scaled per row.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model, from any loader."),
                io.Combo.Input(
                    "format",
                    options=list(FORMATS),
                    tooltip="auto takes FP8 where the card has it, else INT8, as on RTX 30. fp8 and int8 run or fail.",
                ),
                io.String.Input(
                    "keep_blocks",
                    default="",
                    optional=True,
                    tooltip="Blocks to leave unquantized, such as 0, 1, 38-39. The last block is also -1.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, quantized when a sampler loads it.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, format: str, keep_blocks: str = "") -> io.NodeOutput:
        return io.NodeOutput(steps.quantize(model, format, keep_blocks))
