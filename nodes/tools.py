"""Defines the nodes that measure, compare and diagnose."""

import time

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from torch import Tensor

from ..wansprint.graph.profile.grid import DEFAULT_SMS, DEFAULT_TOKENS, MAX_RUNS, MAX_SECONDS, Grid
from ..wansprint.graph.run.execution import MODES, PLANS
from ..wansprint.util.quality import DIFFERENCE_GAIN
from .base import CATEGORY, RecipeNode, checked
from .host import comparing, profiling, recipe
from .host.doctor import diagnose
from .host.prompt import COMPARE, TIMER
from .host.ui import step_time


class ProfileNode(io.ComfyNode):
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
    @checked
    def execute(
        cls,
        model: ModelPatcher,
        token_counts: str,
        sm_counts: str = DEFAULT_SMS,
        warmup: int = Grid.warmup,
        runs: int = Grid.runs,
        seconds_per_cell: float = Grid.seconds,
    ) -> io.NodeOutput:
        return profiling.profile(model, token_counts, sm_counts, warmup, runs, seconds_per_cell)


class ExecutorNode(RecipeNode):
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
    @checked
    def execute(
        cls, model: ModelPatcher, mode: str, plan: str = "auto", plan_json: str = "", profile: str = ""
    ) -> io.NodeOutput:
        return io.NodeOutput(recipe.set_executor(model, mode, plan, plan_json, profile))


class DoctorNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintDoctor",
            display_name="WanSprint Doctor",
            category=CATEGORY,
            description="Checks this machine, and says what would make it faster. Paste its report into a bug report.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip="Adds this model's settings and memory needs."),
                io.Boolean.Input(
                    "retime",
                    default=False,
                    optional=True,
                    tooltip="Times the kernels again, in place of the kept timings. Another may then win.",
                ),
                io.Boolean.Input(
                    "speed",
                    default=False,
                    optional=True,
                    tooltip="Also times one block of the 14B model, stock's way and ours. It needs no model file.",
                ),
            ],
            outputs=[io.String.Output("report", tooltip="It holds no user name or token.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> int:
        """Makes the node run every time, since the machine may have changed."""
        return time.time_ns()

    @classmethod
    def execute(cls, model: ModelPatcher | None = None, retime: bool = False, speed: bool = False) -> io.NodeOutput:
        text = diagnose(model, retime, speed)
        return io.NodeOutput(text, ui={"text": [text]})


class CompareNode(io.ComfyNode):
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
                    min=comparing.MIN_FPS,
                    max=comparing.MAX_FPS,
                    optional=True,
                    tooltip="Of the player. It does not change the figures.",
                ),
                io.Image.Input("other_seed", optional=True, tooltip="A video from another seed, as a scale."),
            ],
            outputs=[
                io.Image.Output("video", tooltip=f"Both side by side, and their difference times {DIFFERENCE_GAIN}."),
                io.String.Output("json", tooltip="PSNR and SSIM, overall and for the worst frame."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> bool:
        return comparing.is_video_wanted()

    @classmethod
    @checked
    def execute(
        cls, reference: Tensor, candidate: Tensor, fps: float = comparing.WAN_FPS, other_seed: Tensor | None = None
    ) -> io.NodeOutput:
        return comparing.compare(reference, candidate, fps, other_seed)


class StepTimerNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=TIMER,
            display_name="WanSprint Step Timer",
            category=CATEGORY,
            description="Times the steps of the samplers after it. Compare with stock adds it to its own prompt.",
            inputs=[
                io.Model.Input("model", tooltip="Any model."),
                io.Combo.Input(
                    "side", options=[*step_time.SIDES, step_time.BOTH], tooltip="Whose time this counts as."
                ),
                io.String.Input("run", tooltip="A new text makes the samplers run again, where they would be cached."),
            ],
            outputs=[io.Model.Output(tooltip="The same model.")],
            is_dev_only=True,
        )

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, side: str, run: str) -> io.NodeOutput:
        return io.NodeOutput(step_time.with_timer(model, side))
