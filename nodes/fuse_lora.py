from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from .base import CATEGORY, RecipeNode, lora_input, strength_input
from .host import fusing, lora_files


class FuseLora(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintFuseLora",
            display_name="WanSprint Fuse LoRA",
            category=CATEGORY,
            description="Adds a LoRA to a Wan model's weights as they load, and shows what it changed and skipped.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model."),
                lora_input("lora_name", "A .safetensors LoRA for Wan, from any trainer."),
                strength_input("strength", 1.0, "How much of the LoRA to add. It may be negative."),
            ],
            outputs=[io.Model.Output(tooltip="The model with the LoRA.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, lora_name: str, strength: float) -> io.NodeOutput:
        return io.NodeOutput(fusing.fuse(model, lora_files.read(lora_name), strength))
