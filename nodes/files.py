"""The nodes that load and save models."""

import json

from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from .base import CATEGORY, checked
from .host import loading, saving


class SaveNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintSave",
            display_name="WanSprint Save",
            category=CATEGORY,
            description="Writes a fused, quantized Wan model as one file that stock ComfyUI loads.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model, with the LoRAs to bake in. After Quantize it is FP8."),
                io.String.Input(
                    "filename_prefix",
                    default="diffusion_models/WanSprint",
                    tooltip="Under the output folder. A number is added, so no file is ever replaced.",
                ),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> int:
        return saving.fingerprint()

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, filename_prefix: str) -> io.NodeOutput:
        workflow = {} if args.disable_metadata else {"prompt": cls.hidden.prompt, **(cls.hidden.extra_pnginfo or {})}
        metadata = {name: json.dumps(workflow[name]) for name in ("prompt", "workflow") if name in workflow}
        return io.NodeOutput(ui=saving.save(model, filename_prefix, metadata))


class LoadDiffusersNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintLoadDiffusers",
            display_name="WanSprint Load Diffusers",
            category=CATEGORY,
            description="Loads the transformers of a diffusers Wan folder as stock models.",
            inputs=[
                io.Combo.Input(
                    "folder",
                    options=list(loading.diffusers_folders()) or [loading.NO_FOLDERS],
                    tooltip="Under models/diffusers.",
                ),
            ],
            outputs=[
                io.Model.Output("high", display_name="high", tooltip="The high-noise expert, or the only model."),
                io.Model.Output("low", display_name="low", tooltip="The low-noise expert, or the only model."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, folder: object = None) -> str:
        return repr(loading.folder_stamp(folder))

    @classmethod
    @checked
    def execute(cls, folder: str) -> io.NodeOutput:
        return io.NodeOutput(*loading.load_folder(folder))
