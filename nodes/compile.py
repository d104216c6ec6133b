from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..wansprint.compile.options import BACKENDS, PRESETS
from .base import CATEGORY, RecipeNode
from .host import steps


class Compile(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintCompile",
            display_name="WanSprint Compile",
            category=CATEGORY,
            description="Compiles a Wan model's blocks once, for every size, LoRA and expert, and keeps them on disk.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model."),
                io.Combo.Input(
                    "backend",
                    options=["auto", *BACKENDS],
                    tooltip="auto takes AOTInductor, else torch.compile, else eager, and says why. The others fail.",
                ),
                io.Combo.Input(
                    "preset",
                    options=list(PRESETS),
                    default="fast",
                    optional=True,
                    tooltip="max tunes every kernel, and takes much longer to compile.",
                ),
                io.String.Input(
                    "options",
                    default="",
                    optional=True,
                    tooltip='Inductor tuning options on top of the preset, such as {"max_autotune": true}.',
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, compiled when a sampler first loads it.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, backend: str, preset: str = "fast", options: str = "") -> io.NodeOutput:
        return io.NodeOutput(steps.compile_blocks(model, backend, preset, options))
