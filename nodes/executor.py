from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..wansprint.graph.run.execution import MODES, PLANS
from .base import CATEGORY, RecipeNode
from .host import steps


class Executor(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintExecutor",
            display_name="WanSprint Executor",
            category=CATEGORY,
            description="A tool for study: runs a Wan block's graph in order, on streams, or on parts of the GPU.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    tooltip="raw: in order. streams: independent nodes on their own streams. staged: by a plan.",
                ),
                io.Combo.Input(
                    "plan",
                    options=["auto", *PLANS],
                    default="auto",
                    optional=True,
                    tooltip="For staged. auto takes plan_json if it is given, else the profile, else one node a stage.",
                ),
                io.String.Input(
                    "plan_json",
                    default="",
                    optional=True,
                    multiline=True,
                    tooltip="Your own stages and lanes. The node's help page has an example.",
                ),
                io.String.Input("profile", default="", optional=True, tooltip="The json of WanSprint Profile."),
            ],
            outputs=[io.Model.Output(tooltip="The model, which gives the same latents.")],
        )

    @classmethod
    def execute(
        cls, model: ModelPatcher, mode: str, plan: str = "auto", plan_json: str = "", profile: str = ""
    ) -> io.NodeOutput:
        return io.NodeOutput(steps.set_executor(model, mode, plan, plan_json, profile))
