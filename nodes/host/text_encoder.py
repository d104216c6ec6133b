"""A CLIP whose UMT5 encoder gets INT8 weights as it loads. It is a shell too, so the input CLIP is only ever read."""

import copy
from typing import Any

import comfy.ops
import torch
from comfy.sd import CLIP
from comfy.text_encoders.t5 import T5, T5LayerNorm
from torch import Tensor

from ...wansprint.errors import WanSprintError
from ...wansprint.quantize.plan import Form
from ...wansprint.recipe import Recipe
from .adopt import over_shell
from .linear import Linear
from .notes import Role
from .refusals import MOVE_IT
from .runtime import Runtime, Shell
from .shell_patcher import ShellPatcher, equip
from .source import Source

# The widest layer, expanded to fp32 for its product, and the temporaries of its trip.
EXPANDED_COPIES = 4
# Two blocks' sources, where they are streamed, in multiples of the same.
STREAMED_COPIES = 5


class Int8Linear(Linear):
    def form(self, recipe: Recipe) -> Form:
        return Form.INT8_STORED


class EncoderPatcher(ShellPatcher):
    def model_state_dict_for_saving(self, *_: Any, **__: Any) -> dict[str, Tensor]:
        """For CLIPSave."""
        return self.fused_weights({name: tensor.dtype for name, tensor in self.outlines().items()})


def quantize_text_encoder(clip: CLIP) -> CLIP:
    out = clip.clone()
    if not isinstance(clip.patcher, EncoderPatcher):
        _check(clip)
        out.patcher = over_shell(clip.patcher, EncoderPatcher, lambda: _make_shell(Source(clip.patcher, prefix="")))
        out.cond_stage_model = out.patcher.model
    out.patcher.note(Role.QUANTIZE, _describe(out.patcher.model.linears))
    return out


def _check(clip: CLIP) -> None:
    transformers = [getattr(encoder, "transformer", None) for encoder in clip.cond_stage_model.children()]
    if [type(transformer) for transformer in transformers] != [T5]:
        raise WanSprintError(
            f"WanSprint needs Wan's UMT5 text encoder, and this is {type(clip.cond_stage_model).__name__}. "
            "In Load CLIP, choose a umt5_xxl file and the type wan."
        )
    for key in (*clip.patcher.injections, *clip.patcher.object_patches.keys() - {"manual_cast_dtype"}):
        raise WanSprintError(f"The patch '{key}' {MOVE_IT}")


def _make_shell(source: Source) -> Shell:
    shell = _outline(source.patcher.model, source, "")
    # What ComfyUI's patcher has noted on the source, and a new one would take for its own.
    vars(shell).update(model_loaded_weight_memory=0, model_lowvram=False, current_weight_patches_uuid=None)
    shell.manual_cast_dtype = torch.float32  # as stock encoders compute
    runtime = Runtime(source, source.patcher.load_device, torch.float32)
    equip(shell, shell, runtime)
    for encoder in shell.children():
        encoder.transformer.register_forward_hook(lambda *_: runtime.conveyor.release(), always_call=True)
    room = (EXPANDED_COPIES + STREAMED_COPIES) * 4 * max(layer.weight.numel() for layer in shell.linears)
    shell.memory_estimation_function = lambda *_, **__: room
    return shell


def _outline(module: Any, source: Source, path: str) -> Any:
    """The same structure with its tensors on meta. Layers are built anew, without the marks of their patcher."""
    if hasattr(module, "in_features"):
        return Int8Linear(module.in_features, module.out_features, module.bias is not None, dtype=torch.float16)
    if isinstance(module, torch.nn.Embedding):
        twin = comfy.ops.manual_cast.Embedding(module.num_embeddings, module.embedding_dim, device="meta")
    elif isinstance(module, T5LayerNorm):
        twin = T5LayerNorm(1, module.variance_epsilon, device="meta")
    else:
        twin = copy.copy(module)
        vars(twin).update({name: table.copy() for name, table in vars(module).items() if isinstance(table, dict)})
    for name in module._parameters:
        twin._parameters[name] = _on_meta(source, f"{path}{name}")
    for name, child in module.named_children():
        twin._modules[name] = _outline(child, source, f"{path}{name}.")
    return twin


def _on_meta(source: Source, name: str) -> torch.nn.Parameter:
    trip = source.trip(name, torch.float32)
    dtype = trip.source.dtype if trip.source.dtype.itemsize > 1 else torch.float16
    return torch.nn.Parameter(torch.empty(trip.shape, dtype=dtype, device="meta"), False)


def _describe(layers: list[Linear]) -> str:
    size = sum(layer.options(Recipe(), torch.float32)[-1].size for layer in layers)
    in_fp16 = sum(2 * layer.weight.numel() for layer in layers)
    text = f"INT8 weights, scaled per row, in {len(layers)} layers: {size / 2**20:.1f} MiB, where fp16 takes "
    text += f"{in_fp16 / 2**20:.1f} MiB."
    if sum(layer.file_size for layer in layers) <= size:
        text += " This file is as small already. From an fp16 file, the result is closer to the original."
    return text
