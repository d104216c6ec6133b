"""Nodes that change the loader's own module, and a loader with layers of its own, as other packs have them."""

import weakref
from typing import Any

import comfy.ops
import comfy.sd
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from torch import Tensor

ORIGINALS: weakref.WeakKeyDictionary[torch.nn.Module, Tensor] = weakref.WeakKeyDictionary()


class ScaleInPlace(io.ComfyNode):
    """Sets a layer's weight to its first values times the factor, and passes on the MODEL that it was given."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.String.Input("layer"), io.Float.Input("factor")]
        return io.Schema(node_id="HarnessScaleInPlace", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, layer: str, factor: float) -> io.NodeOutput:
        module = model.get_model_object(f"diffusion_model.{layer}")
        module.weight.data.copy_(ORIGINALS.setdefault(module, module.weight.data.clone()) * factor)
        return io.NodeOutput(model)


class ChangeInPlace(io.ComfyNode):
    """The change lasts until the model is loaded again."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Combo.Input("change", options=["hook", "forward", "eps", "module"])]
        return io.Schema(node_id="HarnessChangeInPlace", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, change: str) -> io.NodeOutput:
        block = model.get_model_object("diffusion_model.blocks.1")
        layer = block.ffn[2]
        match change:
            case "hook":
                layer.register_forward_hook(lambda _, __, result: result / 2)
            case "forward":
                layer.forward = lambda x: type(layer).forward(layer, x) / 2
            case "eps":
                block.norm2.eps = 10.0
            case "module":
                block.norm2 = torch.nn.Identity()
        return io.NodeOutput(model)


class AddsLora(comfy.ops.manual_cast.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x[..., :1] / 10


class HoldsCodes(torch.nn.Module):
    """Keeps `weight` and `weight_scale` as the file has them, or quantizes a plain weight as it loads."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def _load_from_state_dict(self, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
        weight, scale = tensors[f"{prefix}weight"], tensors.get(f"{prefix}weight_scale")
        if scale is None:
            scale = weight.abs().amax(1, keepdim=True) / 127
            weight = (weight / scale).round().to(torch.int8)
        for name, tensor in {"weight": weight, "weight_scale": scale, "bias": tensors[f"{prefix}bias"]}.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, False))


class LoadWithOwnLayers(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.String.Input("unet_name"), io.Combo.Input("layers", options=["AddsLora", "HoldsCodes"])]
        return io.Schema(node_id="HarnessLoadWithOwnLayers", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, unet_name: str, layers: str) -> io.NodeOutput:
        operations = type("Operations", (comfy.ops.manual_cast,), {"Linear": globals()[layers]})
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        return io.NodeOutput(comfy.sd.load_diffusion_model(path, {"custom_operations": operations}))


class LoadDisTorch(io.ComfyNode):
    """Has the name and the input of ComfyUI-MultiGPU's loader."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.String.Input("unet_name"), io.Float.Input("virtual_vram_gb")]
        return io.Schema(node_id="HarnessUNETLoaderDisTorch2", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, unet_name: str, **_: Any) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        return io.NodeOutput(comfy.sd.load_diffusion_model(path))
