from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from .base import CATEGORY, RecipeNode
from .host.toggle import toggle_xformers


class Xformers(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintXformers",
            display_name="WanSprint Xformers",
            category=CATEGORY,
            description="Turns xformers attention on for the layers where it gives the right numbers, or turns it off.",
            inputs=[
                io.Model.Input("model", tooltip="Any model, Wan or not."),
                io.Boolean.Input(
                    "enabled",
                    default=True,
                    tooltip="Off, this model avoids xformers even if ComfyUI chose it at start.",
                ),
                io.Boolean.Input(
                    "check_backward",
                    default=True,
                    optional=True,
                    tooltip="Also requires right gradients. Sampling does not need them.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model. Layers that failed the probe keep the attention that they had."),
                io.String.Output("report", tooltip="What the probe found for each head size."),
            ],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, enabled: bool, check_backward: bool = True) -> io.NodeOutput:
        return io.NodeOutput(*toggle_xformers(model, enabled, check_backward))
