"""Changes a MODEL in the ways that other packs do."""

import sys
import time
from collections.abc import Callable
from types import MethodType
from typing import Any
from unittest.mock import patch

import comfy.model_management
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor

from .like_packs import LIKE_PACKS

STEPS: list[float] = []


def _time_step(run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    comfy.model_management.synchronize()
    start = time.perf_counter()
    result = run(*args, **kwargs)
    comfy.model_management.synchronize()
    STEPS.append(time.perf_counter() - start)
    return result


def _with_static_shapes(run: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=64):
        return run(*args, **kwargs)


def _on_cudnn(_: object, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: object) -> Tensor:
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _halved(attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return attend(*args, **kwargs) / 2


def _halve_forward(model: ModelPatcher) -> None:
    layer = model.get_model_object("diffusion_model.blocks.1.cross_attn")
    model.add_object_patch(
        "diffusion_model.blocks.1.cross_attn.forward", lambda *a, **k: type(layer).forward(layer, *a, **k) / 2
    )


def _guide(model: ModelPatcher) -> None:
    """As Wan NAG does: embeds a second prompt at once, and binds a method of its own to each cross-attention."""
    net, device = model.get_model_object("diffusion_model"), comfy.model_management.get_torch_device()
    prompt = torch.randn(1, 512, 4096, generator=torch.Generator().manual_seed(3))
    other = net.text_embedding.to(device)(prompt.to(device, comfy.model_management.unet_dtype()))

    def forward(layer: torch.nn.Module, x: Tensor, context: Tensor, **kwargs: Any) -> Tensor:
        second = other[:, : context.shape[1]].to(x).expand_as(context)
        plain, away = (type(layer).forward(layer, x, c, **kwargs) for c in (context, second))
        return 2 * plain - away

    for i, block in enumerate(net.blocks):
        model.add_object_patch(f"diffusion_model.blocks.{i}.cross_attn.forward", MethodType(forward, block.cross_attn))


def _halve_ffn(model: ModelPatcher, through_self: bool) -> None:
    ffn = model.get_model_object("diffusion_model.blocks.1.ffn")
    held = {"layer": None if through_self else ffn}
    forward = MethodType(lambda self, x: torch.nn.Sequential.forward(held["layer"] or self, x) / 2, ffn)
    model.add_object_patch("diffusion_model.blocks.1.ffn.forward", forward)


def _swap_while_running(model: ModelPatcher) -> None:
    """As TeaCache does: changes the module that it was given, around each call."""
    head = model.get_model_object("diffusion_model").head

    def wrapper(run: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
        with head.register_forward_hook(lambda _, __, result: result / 2):
            return run(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def _override_while_sampling(run: Callable[..., Tensor], x: Tensor, sigma: Tensor, options: Any, *args: Any) -> Tensor:
    late = {**options["transformer_options"], "optimized_attention_override": _halved}
    return run(x, sigma, {**options, "transformer_options": late}, *args)


def _cancel_at_last_block(model: ModelPatcher) -> None:
    """Presses Cancel when that weight is worked on."""

    def cancel(change: Tensor) -> Tensor:
        comfy.model_management.interrupt_current_processing()
        return change

    model.add_patches({("diffusion_model.blocks.2.ffn.0.weight", None, cancel): (torch.zeros(512, 256),)})


def _load_short_by(missing: int) -> Callable[[ModelPatcher], None]:
    """As ComfyUI's manager loads a model onto a card with that many bytes too few."""

    def load(run: Callable[..., Any], model: ModelPatcher, *args: Any, **kwargs: Any) -> Any:
        prepared, budget = run(model, *args, **kwargs), model.model_size() - missing
        model.partially_unload(model.offload_device, model.loaded_size())
        model.partially_load(model.load_device, budget - model.loaded_size())
        assert 0 < model.loaded_size() <= budget
        return prepared

    return lambda model: model.add_wrapper(WrappersMP.PREPARE_SAMPLING, load)


def _override(attention: Callable[..., Tensor]) -> Callable[[ModelPatcher], None]:
    return lambda model: model.model_options["transformer_options"].update(optimized_attention_override=attention)


def _budget(fraction: float) -> Callable[[ModelPatcher], None]:
    """ComfyUI sets no budget on a CPU. This asks for memory back, as its manager does on a small card."""

    def squeeze(run: Callable[..., Any], model: ModelPatcher, *args: Any, **kwargs: Any) -> Any:
        prepared = run(model, *args, **kwargs)
        model.partially_unload(model.offload_device, model.loaded_size() - fraction * model.model_size())
        return prepared

    return lambda model: model.add_wrapper(WrappersMP.PREPARE_SAMPLING, squeeze)


def _with_no_room(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """As with a --reserve-vram that leaves nothing."""
    with patch.object(comfy.model_management, "EXTRA_RESERVED_VRAM", 1 << 50):
        return run(*args, **kwargs)


def _on_a_small_device(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with patch.object(comfy.model_management, "get_total_memory", lambda *_, **__: 1 << 20):
        return run(*args, **kwargs)


def _fp8_dtype(present: bool) -> Callable[[ModelPatcher], None]:
    """From now on, WanSprint's probe of the device gives this answer."""

    def answer(_: ModelPatcher) -> None:
        source = next(module for name, module in sys.modules.items() if name.endswith(".wansprint.quant.sources"))
        vars(source).update(holds_fp8=lambda _: present)

    return answer


def _break_once(function: str) -> Callable[[ModelPatcher], None]:
    """The next call of this function by WanSprint's history fails, as on a ComfyUI that has changed."""

    def install(_: ModelPatcher) -> None:
        history = next(module for name, module in sys.modules.items() if name.endswith(".nodes.host.ui.history"))
        original = getattr(history, function)

        def fail(*_: object) -> None:
            setattr(history, function, original)
            raise AttributeError(f"no {function} here")

        setattr(history, function, fail)

    return install


def _run_out_of_memory(call: dict[str, Any], original: dict[str, Any]) -> Any:
    call["img"].new_empty(1 << 50)
    return original["original_block"](call)


def _attention_short_of_memory(times: int) -> Callable[[ModelPatcher], None]:
    """A CPU raises another error than a GPU does, so this raises the GPU's itself."""
    failures = [None] * times

    def attend(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if failures:
            failures.pop()
            raise torch.OutOfMemoryError("Allocation on device: out of memory")
        return stock(*args, **kwargs)

    return _override(attend)


def _copy_to_another_device(model: ModelPatcher) -> None:
    """What MultiGPU CFG Split does for each further card."""
    model.set_additional_models("multigpu", [model.deepclone_multigpu(new_load_device=torch.device("cpu", 1))])


def _skip_block(call: dict[str, Any], _: object) -> Any:
    return {"img": call["img"]}


PATCHES: dict[str, Callable[[ModelPatcher], None]] = {
    "time steps": lambda model: model.add_wrapper(WrappersMP.PREDICT_NOISE, _time_step),
    "static shapes": lambda model: model.add_wrapper(WrappersMP.PREDICT_NOISE, _with_static_shapes),
    "cudnn attention": _override(_on_cudnn),
    "own attention": _override(lambda _, q, k, v, heads, **kwargs: attention_pytorch(q, k, v, heads)),
    "halve attention": _override(_halved),
    "halve forward": _halve_forward,
    "guide": _guide,
    "swap while running": _swap_while_running,
    "halve ffn": lambda model: _halve_ffn(model, through_self=True),
    "halve the source's ffn": lambda model: _halve_ffn(model, through_self=False),
    "late override": lambda model: model.add_wrapper(WrappersMP.PREDICT_NOISE, _override_while_sampling),
    "attn1_patch": lambda model: model.set_model_attn1_patch(lambda c: c["x"] / 2 + (c["q"] - c["k"]).flatten(2) / 8),
    "attn2_patch": lambda model: model.set_model_attn2_patch(lambda call: call["x"] / 2),
    "copy to another device": _copy_to_another_device,
    "cancel": _cancel_at_last_block,
    "weight wrapper": lambda model: model.add_weight_wrapper("diffusion_model.head.head.weight", lambda w: w / 2),
    "half the memory": _budget(0.5),
    "no weights kept": _budget(0),
    "no room": lambda model: model.add_wrapper(WrappersMP.OUTER_SAMPLE, _with_no_room),
    "a device of 1 MiB": lambda model: model.add_wrapper(WrappersMP.OUTER_SAMPLE, _on_a_small_device),
    "no FP8 dtype": _fp8_dtype(False),
    "the FP8 dtype": _fp8_dtype(True),
    "out of memory": lambda model: model.set_model_patch_replace(_run_out_of_memory, "dit", "double_block", 1),
    "out of memory in attention": lambda model: _attention_short_of_memory(100)(model),
    "out of memory in attention, once": lambda model: _attention_short_of_memory(1)(model),
    "out of memory in attention, twice": lambda model: _attention_short_of_memory(2)(model),
    "break the history": _break_once("_extended"),
    "break the times": _break_once("get_progress_state"),
    "skip a block": lambda model: model.set_model_patch_replace(_skip_block, "dit", "double_block", 1),
    "half a MiB short": _load_short_by(1 << 19),
    "1.5 MiB short": _load_short_by(3 << 19),
    **LIKE_PACKS,
}


class Patch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Model.Input("model"), io.Combo.Input("patch", options=list(PATCHES))]
        return io.Schema(node_id="HarnessPatch", inputs=inputs, outputs=[io.Model.Output()])

    @classmethod
    def fingerprint_inputs(cls, patch: str = "", **_: object) -> int:
        """Those that change the server must run each time."""
        return time.time_ns() if patch.endswith("FP8 dtype") else 0

    @classmethod
    def execute(cls, model: ModelPatcher, patch: str) -> io.NodeOutput:
        model = model.clone()
        PATCHES[patch](model)
        return io.NodeOutput(model)
