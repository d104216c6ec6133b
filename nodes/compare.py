from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from torch import Tensor

from ..wansprint.quality import DIFFERENCE_GAIN
from .base import CATEGORY
from .host import comparing, step_time
from .host.stock_prompt import COMPARE, SIDES, TIMER


class Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=COMPARE,
            display_name="WanSprint Compare",
            category=CATEGORY,
            description="Shows how close two videos are, in figures, in words and in a player with a wipe.",
            inputs=[
                io.Image.Input("reference", tooltip="The video to measure against, such as stock ComfyUI's."),
                io.Image.Input("candidate", tooltip="A video of the same size and length."),
                io.Float.Input(
                    "fps",
                    default=comparing.WAN_FPS,
                    min=comparing.LEAST_FPS,
                    max=comparing.MOST_FPS,
                    optional=True,
                    tooltip="Of the player. It does not change the figures.",
                ),
            ],
            outputs=[
                io.Image.Output("video", tooltip=f"Both side by side, and their difference times {DIFFERENCE_GAIN}."),
                io.String.Output("json", tooltip="PSNR and SSIM, overall and for the worst frame."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, reference: Tensor, candidate: Tensor, fps: float = comparing.WAN_FPS) -> io.NodeOutput:
        result = comparing.compare(reference, candidate, fps)
        return io.NodeOutput(result.video, result.text, ui=result.ui)


class StepTimer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=TIMER,
            display_name="WanSprint Step Timer",
            category=CATEGORY,
            description="Times the steps of the samplers after it. Compare with stock adds it to its own prompt.",
            inputs=[
                io.Model.Input("model", tooltip="Any model."),
                io.Combo.Input("side", options=list(SIDES), tooltip="Whose time this counts as."),
                io.String.Input("run", tooltip="A new text makes the samplers run again, where they would be cached."),
            ],
            outputs=[io.Model.Output(tooltip="The same model.")],
            is_dev_only=True,
        )

    @classmethod
    def execute(cls, model: ModelPatcher, side: str, run: str) -> io.NodeOutput:
        return io.NodeOutput(step_time.with_timer(model, side))
