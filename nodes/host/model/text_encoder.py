"""A CLIP whose UMT5 encoder runs through the store, as its file has it or in INT8. The input is only read."""

import copy
import math
import uuid
from typing import Any

import comfy.ops
import torch
from comfy.sd import CLIP
from comfy.text_encoders.t5 import T5, T5LayerNorm
from torch import Tensor

from ....wansprint.engine.reporter import Topic
from ....wansprint.quant.format import Packed
from ....wansprint.quant.int8 import Int8WeightOnly
from ....wansprint.quant.quantization import EncoderQuantization
from ....wansprint.util.errors import WanSprintError
from ....wansprint.weights.plan import WeightPlan
from ..compat.refusals import MOVE_IT
from .layers import Linear, TokenEmbedding
from .meta_model import MetaModel
from .patcher import MetaPatcher
from .source import SourceWeights
from .wrap import over_meta_model

# The card holds so many fp32 copies of the widest layer: one for its matmul, and the temporaries of converting it.
EXPANDED_COPIES = 4
# Where they are streamed, two blocks' sources take as much as this many more.
STREAMED_COPIES = 5
IN_INT8 = "wansprint.in_int8"


class EncoderPatcher(MetaPatcher):
    @property
    def quantization(self) -> EncoderQuantization:
        return EncoderQuantization(Int8WeightOnly() if self.attachments.get(IN_INT8) else Packed(torch.float32))

    def model_state_dict_for_saving(self, *_: Any, **__: Any) -> dict[str, Tensor]:
        """Gives CLIPSave the fused weights."""
        return self.fused_weights({name: tensor.dtype for name, tensor in self.meta.lazy_weights.items()})


def wrap_text_encoder(clip: CLIP) -> CLIP:
    """Returns a clone that gives the same embeddings, and neither copies nor pins the file."""
    out = clip.clone()
    if not isinstance(clip.patcher, EncoderPatcher):
        _check(clip)
        out.patcher = over_meta_model(
            clip.patcher, EncoderPatcher, lambda: _make_meta_model(SourceWeights(clip.patcher, prefix=""))
        )
        out.cond_stage_model = out.patcher.model
    return out


def quantize_text_encoder(clip: CLIP) -> CLIP:
    out = wrap_text_encoder(clip)
    out.patcher.set_attachments(IN_INT8, True)
    out.patcher.patches_uuid = uuid.uuid4()  # it tells ComfyUI that the weights differ
    out.patcher.note(Topic.QUANTIZE, _describe(out.patcher.plan))
    return out


def why_not_the_same(clip: CLIP) -> str | None:
    """Finds what the store would read otherwise than the loader's own layers do."""
    source = clip.patcher.meta.source
    if any(source.spec(name).decode for name, info in source.tensors.items() if info.is_table):
        return "Its table of tokens is packed."
    # Dynamic VRAM keeps the file's tensors, and applies a flag such as --fp8_e4m3fn-text-enc as it uploads them.
    for name, layer in source.patcher.model.named_modules():
        dtype = getattr(layer, "weight_comfy_model_dtype", None)
        if dtype and f"{name}.weight" in source.tensors:
            stored = source.spec(f"{name}.weight").source.dtype
            if dtype != stored and dtype.itemsize <= stored.itemsize:
                return f"ComfyUI rounds this file's weights to {str(dtype).removeprefix('torch.')}."
    return None


def _check(clip: CLIP) -> None:
    transformers = [getattr(encoder, "transformer", None) for encoder in clip.cond_stage_model.children()]
    if [type(transformer) for transformer in transformers] != [T5]:
        raise WanSprintError(
            f"WanSprint needs Wan's UMT5 text encoder, and this is {type(clip.cond_stage_model).__name__}. "
            "In Load CLIP, choose a umt5_xxl file and the type wan."
        )
    patches = [*clip.patcher.injections, *clip.patcher.object_patches.keys() - {"manual_cast_dtype"}]
    if patches:
        raise WanSprintError(f"The patch '{patches[0]}' {MOVE_IT}")


def _make_meta_model(source: SourceWeights) -> torch.nn.Module:
    model = _meta_copy(source.patcher.model, source, "")
    # ComfyUI's patcher has noted these on the source, and a new one would take them for its own.
    vars(model).update(model_loaded_weight_memory=0, model_lowvram=False, current_weight_patches_uuid=None, device=None)
    model.manual_cast_dtype = torch.float32  # as stock encoders compute
    meta = model.wansprint = MetaModel(model, source, torch.float32)
    branch = meta.branch

    def free_streamed(*_: object) -> None:
        branch.store.restream()

    for encoder in model.children():
        encoder.transformer.register_forward_hook(free_streamed, always_call=True)
    need = (
        (EXPANDED_COPIES + STREAMED_COPIES)
        * 4
        * max((layer.weight.numel() for layer in meta.linears.values()), default=0)
    )
    model.memory_estimation_function = lambda *_, **__: need
    return model


def _meta_copy(module: Any, source: SourceWeights, path: str) -> Any:
    """Copies the structure, with its tensors on meta. Layers are built anew, without the marks of their patcher."""
    if hasattr(module, "in_features"):
        return Linear(module.in_features, module.out_features, module.bias is not None, dtype=torch.float16)
    if path.endswith(".shared."):
        copied: Any = TokenEmbedding(module.num_embeddings, module.embedding_dim, device="meta")
    elif isinstance(module, torch.nn.Embedding):
        copied = comfy.ops.manual_cast.Embedding(module.num_embeddings, module.embedding_dim, device="meta")
    elif isinstance(module, T5LayerNorm):
        copied = T5LayerNorm(1, module.variance_epsilon, device="meta")
    else:
        copied = copy.copy(module)
        vars(copied).update({name: table.copy() for name, table in vars(module).items() if isinstance(table, dict)})
    for name in module._parameters:
        copied._parameters[name] = _on_meta(source, f"{path}{name}")
    for name, child in module.named_children():
        copied._modules[name] = _meta_copy(child, source, f"{path}{name}.")
    return copied


def _on_meta(source: SourceWeights, name: str) -> torch.nn.Parameter:
    spec = source.spec(name)
    dtype = spec.source.dtype if spec.source.dtype.itemsize > 1 else torch.float16
    return torch.nn.Parameter(torch.empty(spec.shape, dtype=dtype, device="meta"), False)


def _describe(plan: WeightPlan) -> str:
    layers = [plan.tensors[name] for name in plan.linears]
    size = plan.size_of(plan.linears)
    in_fp16 = sum(2 * math.prod(layer.shape) for layer in layers)
    text = f"INT8 weights, scaled per row, in {len(layers)} layers: {size / 2**20:.1f} MiB, where fp16 takes "
    text += f"{in_fp16 / 2**20:.1f} MiB."
    if sum(layer.file_size for layer in layers) <= size:
        text += " This file is as small already. From an fp16 file, the result is closer to the original."
    return text
