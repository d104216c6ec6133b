from comfy.sd import CLIP
from comfy_api.latest import io

from .base import CATEGORY, RecipeNode
from .host.text_encoder import quantize_text_encoder


class QuantizeTextEncoder(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintQuantizeTextEncoder",
            display_name="WanSprint Quantize Text Encoder",
            category=CATEGORY,
            description="Holds the linear layers of Wan's text encoder in INT8, in half the memory of fp16.",
            inputs=[io.Clip.Input("clip", tooltip="UMT5, from an fp16 or fp8_scaled file.")],
            outputs=[io.Clip.Output(tooltip="The text encoder, quantized when a prompt is encoded.")],
        )

    @classmethod
    def execute(cls, clip: CLIP) -> io.NodeOutput:
        return io.NodeOutput(quantize_text_encoder(clip))
