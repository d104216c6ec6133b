from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..wansprint.graph.profile.grid import DEFAULT_SMS, DEFAULT_TOKENS, MAX_RUNS, MAX_SECONDS, Grid
from .base import CATEGORY
from .host import profiling


class Profile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintProfile",
            display_name="WanSprint Profile",
            category=CATEGORY,
            description="Shows where the time of a Wan step goes on this card, by timing each operation of a block.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model, stock or after WanSprint's nodes."),
                io.String.Input(
                    "token_counts",
                    default=DEFAULT_TOKENS,
                    tooltip="Video sizes or token counts, such as 832x480x81, 1560.",
                ),
                io.String.Input(
                    "sm_counts",
                    default=DEFAULT_SMS,
                    optional=True,
                    tooltip="How much of the GPU each timing gets, as shares or as counts of SMs, such as 16, 50%.",
                ),
                io.Int.Input(
                    "warmup", default=Grid.warmup, min=0, max=MAX_RUNS, optional=True, tooltip="Runs that do not count."
                ),
                io.Int.Input(
                    "runs", default=Grid.runs, min=1, max=MAX_RUNS, optional=True, tooltip="Runs for each median."
                ),
                io.Float.Input(
                    "seconds_per_cell",
                    default=Grid.seconds,
                    min=0.001,
                    max=MAX_SECONDS,
                    step=0.001,
                    optional=True,
                    tooltip="The time for one node at one size and SM count. It cuts warmup and runs short.",
                ),
            ],
            outputs=[
                io.Image.Output("charts", tooltip="Where the time goes, and then the nodes' heat maps."),
                io.String.Output("json", tooltip="The profile, which WanSprint Executor can make a plan from."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        token_counts: str,
        sm_counts: str = DEFAULT_SMS,
        warmup: int = Grid.warmup,
        runs: int = Grid.runs,
        seconds_per_cell: float = Grid.seconds,
    ) -> io.NodeOutput:
        result = profiling.profile(model, token_counts, sm_counts, warmup, runs, seconds_per_cell)
        return io.NodeOutput(result.images, result.text, ui=result.ui)
