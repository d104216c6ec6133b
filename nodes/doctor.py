import time

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from .base import CATEGORY
from .host.diagnosis import diagnose


class Doctor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintDoctor",
            display_name="WanSprint Doctor",
            category=CATEGORY,
            description="Checks this machine, and says what would make it faster. Paste its report into a bug report.",
            inputs=[io.Model.Input("model", optional=True, tooltip="Adds this model's settings and memory needs.")],
            outputs=[io.String.Output("report", tooltip="It holds no user name or token.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> int:
        """The machine may have changed since the last run."""
        return time.time_ns()

    @classmethod
    def execute(cls, model: ModelPatcher | None = None) -> io.NodeOutput:
        text = diagnose(model)
        return io.NodeOutput(text, ui={"text": [text]})
