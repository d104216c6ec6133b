"""From a stock MODEL to one of ours, over a private, weightless copy of its structure. The loader's is only read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from comfy.ldm.wan.model import WanSelfAttention
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....wansprint.engine.reporter import Topic
from ....wansprint.util.codes import Code
from ....wansprint.util.switches import torch_defaults
from ....wansprint.wan.config import WanConfig
from ....wansprint.weights.convert import convert_all
from ..compat.changes import Snapshot
from ..compat.compile_nodes import take_compile_request
from ..compat.loader_module import check_loader_module
from ..compat.refusals import check_wrappable, rebound_patches
from ..compat.unknown_nodes import unknown_nodes
from ..ui.step_time import time_steps
from .attention import SelfAttention
from .building import attach_block
from .experts import check_expert
from .keeping import note_loaders
from .linear import Linear, Operations
from .memory import prepare_sampling
from .origin import ORIGIN, file_of, nodes_before, origin_of, patches_by_loader, texts_before, with_loras
from .patch_embed import PatchEmbed
from .patcher import RECIPE, MetaPatcher
from .runtime import Runtime
from .source import SourceWeights
from .sprint_patcher import SprintPatcher
from .tensors import attach

Ours = TypeVar("Ours", bound=MetaPatcher)

# What belongs to a patcher's module. Everything else is a setting of the branch, and is taken over.
MODULE_STATE = {
    "model",
    "parent",  # if it led to the stock patcher, our weights would survive an unload
    "size",
    "backup",
    "backup_buffers",
    "object_patches_backup",
    "pinned",
    "hook_backup",
    "cached_hook_patches",
    "current_hooks",
    "cached_patcher_init",
    "clone_base_uuid",
}


def wrap(model: ModelPatcher, wired_to: str = "model", checks_loras: bool = True) -> SprintPatcher:
    """A clone that is safe to change. `wired_to` is the running node's input that it came in by."""
    if isinstance(model, SprintPatcher):
        return model.clone()
    original, model = model, model.clone()
    asks_to_compile = take_compile_request(model)
    check_wrappable(model)
    texts = texts_before(wired_to)
    wrapped = over_meta_model(model, SprintPatcher, lambda: make_meta_model(_source_of(model, texts)))
    check_loader_module(model, wrapped.model.as_built)
    note_loaders(wrapped.model, wired_to)
    wrapped.object_patches = rebound_patches(model, wrapped.model)
    wrapped.set_attachments(ORIGIN, origin_of(wrapped.runtime.source.patcher, texts))
    loras = with_loras((), patches_by_loader(original), wrapped.shapes(), texts)
    wrapped.set_attachments(RECIPE, replace(wrapped.recipe, loras=loras))
    wrapped.add_wrapper(WrappersMP.OUTER_SAMPLE, _with_torch_defaults)
    wrapped.add_wrapper(WrappersMP.OUTER_SAMPLE, check_expert)
    wrapped.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare_sampling)
    wrapped.add_wrapper(WrappersMP.SAMPLER_SAMPLE, time_steps)
    if wrapped.runtime.source.from_file:
        text = (
            "ComfyUI's loader drops this file's scales, so its own video is wrong. WanSprint reads them from the file."
        )
        wrapped.note(Topic.GENERAL, text)
    if asks_to_compile:
        wrapped.compile_as_asked()
    if any("DisTorch" in str(entry.get("class_type")) for entry in nodes_before(wired_to)):
        text = (
            "DisTorch's allocation is not used, and not needed: WanSprint keeps on the card what fits, and streams the "
            "rest from RAM while the card computes."
        )
        wrapped.note(Topic.GENERAL, text, Code.INPUT_NOT_USED)
    if checks_loras:
        wrapped.check_loras()
    return wrapped


@torch_defaults()
def _with_torch_defaults(sample: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    return sample(*args, **kwargs)


def _source_of(model: ModelPatcher, texts: Sequence[str]) -> SourceWeights:
    source = SourceWeights(model)
    if path := file_of(source.patcher, texts):
        source.restore_scales(path)
    return source


def over_meta_model(stock: ModelPatcher, kind: type[Ours], make: Callable[[], torch.nn.Module]) -> Ours:
    """A patcher with the settings of `stock`, over the meta model of its module."""
    check_loader_module(stock)
    unknown_nodes.assume_one_unless_watching(stock)
    root = MetaPatcher.roots.get(id(stock.model))  # a root keeps its source alive, so the id cannot be reused
    if root is None:
        root = MetaPatcher.roots[id(stock.model)] = kind(make(), stock.load_device, stock.offload_device)
    wrapped, settings = root.clone(), stock.clone()
    for name in vars(wrapped).keys() & vars(settings).keys() - MODULE_STATE:
        setattr(wrapped, name, getattr(settings, name))
    return wrapped


def make_meta_model(source: SourceWeights) -> BaseModel:
    original = source.patcher.model.model_config
    config = object.__new__(type(original))  # copy.copy fails, since its __getattr__ answers None to every name
    vars(config).update(vars(original))
    # From the config, since the module may wear another branch's dtype.
    dtype = original.manual_cast_dtype or original.unet_config["dtype"]
    config.unet_config = {**original.unet_config, "dtype": dtype}
    config.custom_operations, config.quant_config, config.manual_cast_dtype = Operations, None, None
    meta_model = config.get_model({}, "", device=torch.device("meta"))
    net, runtime = meta_model.diffusion_model, Runtime(source, source.patcher.load_device, dtype)
    attach(meta_model, net, runtime)

    as_built = meta_model.as_built = {path: Snapshot(module) for path, module in meta_model.named_modules()}
    # After each call, while the card is still busy, since a wrapper may change the loader's layers around a step.
    net.register_forward_hook(lambda *_: check_loader_module(source.patcher, as_built))
    for module in net.modules():
        if type(module) is WanSelfAttention:
            module.__class__, module.runtime = SelfAttention, runtime
    meta_model.blocks = [*net.blocks, *getattr(net, "vace_blocks", ())]
    for index, block in enumerate(meta_model.blocks):
        block.self_attn.index = index
        attach_block(block, runtime, index)
    shapes = {name: tensor.shape for name, tensor in net.state_dict().items()}
    meta_model.config = WanConfig.of_shapes(shapes, {"num_heads": net.num_heads, "eps": net.eps}, "This model")
    net.register_forward_pre_hook(runtime.begin_call, with_kwargs=True)
    if tuple(net.patch_size) == (1, 2, 2):
        net.patch_embedding.__class__ = PatchEmbed
        net.patch_embedding.attach()
    PromptEmbedding.attach(net, runtime)
    return meta_model


class PromptEmbedding(torch.nn.Sequential):
    """Other nodes call it before any sampler has loaded it, as KJNodes' Wan NAG does.

    Outside a step it uses the file's weights, as a freshly loaded stock model does, whichever branch is loaded.
    """

    runtime: Runtime
    in_step = False

    @classmethod
    def attach(cls, net: torch.nn.Module, runtime: Runtime) -> None:
        embedding = net.get_submodule("text_embedding")
        embedding.__class__ = cls
        vars(embedding).update(runtime=runtime)
        net.register_forward_pre_hook(lambda *_: vars(embedding).update(in_step=True))
        net.register_forward_hook(lambda *_: vars(embedding).update(in_step=False), always_call=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.in_step:
            return super().forward(x)
        for layer in self:
            if isinstance(layer, Linear):
                specs = [self.runtime.source.spec(f"{layer.name}.{name}", x.dtype) for name in ("weight", "bias")]
                weight, bias = convert_all(specs, x.device, self.runtime.pinned)
                x = F.linear(x, weight.qdata, bias.qdata)
            else:
                x = layer(x)
        return x
