from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..wansprint.attention.choice import DENSE_TOLERANCE, MODES, SPARSE_TOLERANCE
from .base import CATEGORY, RecipeNode
from .host import steps


class Attention(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintAttention",
            display_name="WanSprint Attention",
            category=CATEGORY,
            description="Runs a Wan model's self-attention on the fastest kernel here, and checks every result.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    tooltip="auto takes the fastest of exact and 8bit. sparse skips part of the work, and loses more.",
                ),
                io.Float.Input(
                    "tolerance",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.005,
                    optional=True,
                    tooltip="A head with a larger relative error is computed again exactly. "
                    f"0 takes the default: {DENSE_TOLERANCE}, or {SPARSE_TOLERANCE} for sparse.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, whose kernel is chosen when a sampler runs it.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, mode: str, tolerance: float = 0.0) -> io.NodeOutput:
        return io.NodeOutput(steps.set_attention(model, mode, tolerance))
