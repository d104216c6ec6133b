from comfy_api.latest import io

from .base import CATEGORY
from .host import diffusers_folders


class LoadDiffusers(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintLoadDiffusers",
            display_name="WanSprint Load Diffusers",
            category=CATEGORY,
            description="Loads the transformers of a diffusers Wan folder as stock models.",
            inputs=[
                io.Combo.Input("folder", options=list(diffusers_folders.folders()), tooltip="Under models/diffusers."),
            ],
            outputs=[
                io.Model.Output("high", display_name="high", tooltip="The high-noise expert, or the only model."),
                io.Model.Output("low", display_name="low", tooltip="The low-noise expert, or the only model."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: object = None) -> str:
        return repr(diffusers_folders.stamp(folder))

    @classmethod
    def execute(cls, folder: str) -> io.NodeOutput:
        return io.NodeOutput(*diffusers_folders.load(folder))
