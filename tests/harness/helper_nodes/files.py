"""Loaders for tiny files, and a look at what a loaded model holds."""

import hashlib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import comfy.ldm.wan.vae2_2
import comfy.lora
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from safetensors.torch import load_file, save_file
from torch import Tensor


class TinyTextEncoder(io.ComfyNode):
    """CLIPLoader assumes UMT5-XXL's size. This takes the same inputs, and the size from the file."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.String.Input(name) for name in ("clip_name", "type", "device")]
        return io.Schema(node_id="HarnessTinyTextEncoder", inputs=inputs, outputs=[io.Clip.Output()])

    @classmethod
    def execute(cls, clip_name: str, type: str, device: str) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("text_encoders", clip_name)
        _, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
        options = {"umt5xxl_model_config": json.loads(metadata["config"])}
        return io.NodeOutput(comfy.sd.load_clip([path], clip_type=comfy.sd.CLIPType.WAN, model_options=options))


class TinyVae(io.ComfyNode):
    """VAELoader assumes the size of Wan 2.2's VAE. This takes the same input, and the size from the file."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessTinyVae", inputs=[io.String.Input("vae_name")], outputs=[io.Vae.Output()])

    @classmethod
    def execute(cls, vae_name: str) -> io.NodeOutput:
        path = folder_paths.get_full_path_or_raise("vae", vae_name)
        tensors, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
        stock, sizes = comfy.ldm.wan.vae2_2.WanVAE, json.loads(metadata["sizes"])
        with patch.object(comfy.ldm.wan.vae2_2, "WanVAE", lambda **settings: stock(**settings | sizes)):
            return io.NodeOutput(comfy.sd.VAE(sd=tensors))


class LoadFrames(io.ComfyNode):
    """A video with no rounding, from a safetensors file in the input folder."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessLoadFrames", inputs=[io.String.Input("name")], outputs=[io.Image.Output()])

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(load_file(folder_paths.get_annotated_filepath(name))["frames"])


class GgufTensor(Tensor):
    """Bytes that give their decoded shape."""

    shape = property(lambda self: vars(self).get("tensor_shape", self.size()))


class GGMLOps(comfy.ops.manual_cast):
    """Has the names of ComfyUI-GGUF's classes."""

    class Linear(torch.nn.Module):
        def __init__(self, *_: object, **__: object) -> None:
            super().__init__()

        def _load_from_state_dict(self, tensors: dict[str, Tensor], prefix: str, *_: object) -> None:
            vars(self).update(weight=tensors[f"{prefix}weight"], bias=tensors[f"{prefix}bias"])

        def get_weight(self, tensor: Any, dtype: torch.dtype) -> Tensor:
            import gguf

            values = gguf.dequantize(tensor.as_subclass(Tensor).cpu().numpy(), tensor.tensor_type)
            return torch.from_numpy(values).to(tensor.device, dtype).view(tensor.shape)


class LoadGguf(io.ComfyNode):
    """Holds a GGUF file's weights as ComfyUI-GGUF does, which is in no package index. The MODEL cannot sample."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessLoadGguf", inputs=[io.String.Input("unet_name")], outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, unet_name: str) -> io.NodeOutput:
        import gguf

        tensors = {}
        for entry in gguf.GGUFReader(folder_paths.get_full_path_or_raise("diffusion_models", unet_name), "c").tensors:
            tensors[entry.name] = tensor = torch.from_numpy(entry.data).as_subclass(GgufTensor)
            vars(tensor).update(tensor_type=entry.tensor_type, tensor_shape=torch.Size(entry.shape.tolist()[::-1]))
        load = partial(comfy.sd.load_diffusion_model_state_dict, model_options={"custom_operations": GGMLOps})
        return io.NodeOutput(load(tensors, disable_dynamic=True))


class LoraText(io.ComfyNode):
    """Loads each <lora:name:strength> in a text, as some packs do, and all of them into one clone."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.String.Input("text")]
        return io.Schema(node_id="HarnessLoraText", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, text: str) -> io.NodeOutput:
        model, names = model.clone(), {Path(name).stem: name for name in folder_paths.get_filename_list("loras")}
        for stem, strength in re.findall(r"<lora:([^:]+):([^>]+)>", text):
            lora = comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("loras", names[stem]))
            model.add_patches(
                comfy.lora.load_lora(lora, comfy.lora.model_lora_keys_unet(model.model, {})), float(strength)
            )
        return io.NodeOutput(model)


class WeightDigests(io.ComfyNode):
    """Loads a WanSprint MODEL, and gives a digest of each 8-bit weight's codes."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessWeightDigests", inputs=[io.Model.Input("model")], is_output_node=True)

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        comfy.model_management.load_models_gpu([model])
        weights = {name: model.store.ready(name) for name in model.plan.linears}
        codes = {name: weight.values for name, weight in weights.items() if "scale" in weight.parts}
        digests = {name: hashlib.sha256(t.view(torch.uint8).cpu().numpy()).hexdigest() for name, t in codes.items()}
        return io.NodeOutput(ui={"digests": [digests]})


class Encode(io.ComfyNode):
    """Encodes a text into a file, and gives the bytes that the encoder has loaded, before and after an offload."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Clip.Input("clip"), io.String.Input("text"), io.String.Input("file")]
        return io.Schema(node_id="HarnessEncode", inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, clip: comfy.sd.CLIP, text: str, file: str) -> io.NodeOutput:
        [[embedding, _]] = clip.encode_from_tokens_scheduled(clip.tokenize(text))
        save_file({"embedding": embedding.contiguous()}, file)
        store = getattr(clip.patcher, "store", None)
        weights = filter(None, map(store.ready, store.plan.linears)) if store else []
        tensors = [tensor for weight in weights for tensor in weight.parts.values()]
        sizes = {"linear": [sum(tensor.nbytes for tensor in tensors)], "loaded": [clip.patcher.loaded_size()]}
        comfy.model_management.unload_all_models()
        return io.NodeOutput(ui={**sizes, "offloaded": [clip.patcher.loaded_size()]})
