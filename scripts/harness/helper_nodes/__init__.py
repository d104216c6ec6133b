"""Nodes for the demo, the tests and the benchmarks. Users never get them."""

import json
import time
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import ComfyExtension, io
from torch import Tensor

from .attention import CountXformers, Sabotage, TinyFlux


class RandomInputs(io.ComfyNode):
    """What WanImageToVideo gives, without a text encoder or a VAE."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        sizes = [io.Int.Input(name, max=1 << 20) for name in ("width", "height", "length", "batch", "prompt_tokens")]
        outputs = [io.Conditioning.Output("positive"), io.Conditioning.Output("negative"), io.Latent.Output()]
        return io.Schema(node_id="HarnessRandomInputs", inputs=sizes, outputs=outputs)

    @classmethod
    def execute(cls, width: int, height: int, length: int, batch: int, prompt_tokens: int) -> io.NodeOutput:
        generator = torch.Generator().manual_seed(0)
        shape = (16, (length + 3) // 4, height // 8, width // 8)
        image = {"concat_latent_image": torch.randn(1, *shape, generator=generator)}
        prompts = torch.randn(2, 1, prompt_tokens, 4096, generator=generator)
        prompts[:, :, 64:] = 0  # padding, as Wan's text encoder leaves it
        return io.NodeOutput([[prompts[0], image]], [[prompts[1], image]], {"samples": torch.zeros(batch, *shape)})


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


_steps: list[float] = []


def _time_step(run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    comfy.model_management.synchronize()
    start = time.perf_counter()
    result = run(*args, **kwargs)
    comfy.model_management.synchronize()
    _steps.append(time.perf_counter() - start)
    return result


def _with_static_shapes(run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=64):
        return run(*args, **kwargs)


def _on_cudnn(_: object, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: object) -> Tensor:
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _on_kitchen(_: object, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: object) -> Tensor:
    from comfy_kitchen import int8_attention

    return int8_attention(*(t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))).transpose(1, 2).flatten(2)


def _halved(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return attend(*args, **kwargs) / 2


def _halve_forward(model: ModelPatcher) -> None:
    layer = model.get_model_object("diffusion_model.blocks.1.cross_attn")
    model.add_object_patch(
        "diffusion_model.blocks.1.cross_attn.forward", lambda *a, **k: type(layer).forward(layer, *a, **k) / 2
    )


def _override(attention: Callable[..., Tensor]) -> Callable[[ModelPatcher], None]:
    return lambda model: model.model_options["transformer_options"].update(optimized_attention_override=attention)


def _budget(fraction: float) -> Callable[[ModelPatcher], None]:
    """ComfyUI sets no budget on a CPU. This asks for memory back, as its manager does on a small card."""

    def squeeze(run: Callable[..., Any], model: ModelPatcher, *args: Any, **kwargs: Any) -> Any:
        prepared = run(model, *args, **kwargs)
        model.partially_unload(model.offload_device, model.loaded_size() - fraction * model.model_size())
        return prepared

    return lambda model: model.add_wrapper(WrappersMP.PREPARE_SAMPLING, squeeze)


PATCHES: dict[str, Callable[[ModelPatcher], None]] = {
    "time steps": lambda model: model.add_wrapper(WrappersMP.PREDICT_NOISE, _time_step),
    "static shapes": lambda model: model.add_wrapper(WrappersMP.PREDICT_NOISE, _with_static_shapes),
    "cudnn attention": _override(_on_cudnn),
    "kitchen attention": _override(_on_kitchen),
    "own attention": _override(lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)),
    "halve attention": _override(_halved),
    "halve forward": _halve_forward,
    "attn1_patch": lambda model: model.set_model_attn1_patch(lambda call: call["x"] / 2),
    "weight wrapper": lambda model: model.add_weight_wrapper("diffusion_model.head.head.weight", lambda w: w / 2),
    "half the memory": _budget(0.5),
}


class Patch(io.ComfyNode):
    """Changes a MODEL in the ways that other packs do."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Combo.Input("patch", options=list(PATCHES))]
        return io.Schema(node_id="HarnessPatch", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def execute(cls, model: ModelPatcher, patch: str) -> io.NodeOutput:
        model = model.clone()
        PATCHES[patch](model)
        return io.NodeOutput(model)


class Report(io.ComfyNode):
    """Hands over the times of the steps since the last report."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessReport", inputs=[io.Latent.Input("samples")], is_output_node=True)

    @classmethod
    def execute(cls, samples: dict[str, Tensor]) -> io.NodeOutput:
        steps = _steps.copy()
        _steps.clear()
        if not samples["samples"].isfinite().all():
            raise ValueError("The latents hold NaN or infinity.")
        return io.NodeOutput(ui={"steps": steps})


class LoadedBytes(io.ComfyNode):
    """Loads a MODEL, and gives the size that ComfyUI's memory manager is told before and after."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessLoadedBytes", inputs=[io.Model.Input("model")], is_output_node=True)

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        announced = model.model_size()
        comfy.model_management.load_models_gpu([model])
        return io.NodeOutput(ui={"bytes": [announced, model.loaded_size()]})


class Helpers(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [RandomInputs, TinyTextEncoder, Patch, Report, LoadedBytes, Sabotage, CountXformers, TinyFlux]


async def comfy_entrypoint() -> Helpers:
    return Helpers()
