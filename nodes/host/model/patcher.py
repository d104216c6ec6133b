"""The patcher of our MODEL and CLIP. Loading converts each weight as the recipe says, and unloading drops them."""

import logging
import time
import weakref
from collections.abc import Iterator
from contextlib import closing
from typing import Any, ClassVar

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.reporter import Level, Message, Topic
from ....wansprint.kernels.matmul import MATMUL_KERNELS, kernels_for
from ....wansprint.util.codes import Code
from ....wansprint.util.errors import WanSprintError
from ....wansprint.weights.streaming import Residency, keeping_rank, plan_residency
from ....wansprint.weights.upload import upload_ahead
from ..compat.patches import compute_dtype, misfits, stock_skips
from ..compat.refusals import HOOK_LORAS, NO_CFG_SPLIT, SELECT_FIRST, check_loadable
from ..compat.xformers import TOGGLE
from ..ui.node_reporter import NodeReporter
from .linear import Linear
from .runtime import MetaModel, Runtime

RECIPE, REPORTER = "wansprint.recipe", "wansprint.reporter"


def attach(meta_model: MetaModel, net: torch.nn.Module, runtime: Runtime) -> None:
    """Gives a meta model what this patcher reads. `net` is the part of it whose names the source has."""
    meta_model.runtime, meta_model.device, meta_model.linears = runtime, None, []
    for name, module in net.named_modules():
        if isinstance(module, Linear):
            module.attach(runtime, name)
            meta_model.linears.append(module)
    meta_model.small_tensors = list(_small_tensors(net))
    # Some layers, such as Animate's, ignore the device that they are built for, and would pass for loaded.
    _empty(meta_model)


def _empty(meta_model: MetaModel) -> None:
    for _, table, key in meta_model.small_tensors:
        table[key] = torch.nn.Parameter(torch.empty_like(table[key], device="meta"), False)


def _small_tensors(net: torch.nn.Module) -> Iterator[tuple[str, dict[str, Tensor], str]]:
    """All but the linear weights: the full name, the module's table that holds it, and its name there."""
    for path, module in net.named_modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and not (isinstance(module, Linear) and name == "weight"):
                    yield f"{path}.{name}".lstrip("."), table, name


class MetaPatcher(ModelPatcher):
    """A stock patcher over a meta model: a private copy of a module, whose linear weights stay on the meta device."""

    roots: ClassVar["weakref.WeakValueDictionary[int, MetaPatcher]"] = weakref.WeakValueDictionary()
    """One for each loaded file, so that our branches replace each other in VRAM as stock clones do."""

    @property
    def recipe(self) -> Recipe:
        return self.attachments.get(RECIPE, Recipe())

    @property
    def reporter(self) -> NodeReporter:
        return self.attachments.get(REPORTER) or NodeReporter()

    @property
    def runtime(self) -> Runtime:
        return self.model.runtime

    def note(self, topic: Topic, text: str, level: Level = logging.INFO) -> None:
        """On the node that is running, now and whenever this model is used."""
        self.set_attachments(REPORTER, self.reporter.with_note(Message(topic, text, level)))

    def meta_tensors(self) -> dict[str, Tensor]:
        """Every tensor by name, for its shape and dtype only."""
        small = {name: table[key] for name, table, key in self.model.small_tensors}
        return small | {layer.key: layer.weight for layer in self.model.linears}

    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.meta_tensors().items()}

    def prepare(self, runtime: Runtime) -> Runtime:
        """Sets it up for this branch."""
        runtime.recipe = self.recipe
        runtime.reporter = self.reporter
        runtime.patches = self.patches
        runtime.toggle = self.attachments.get(TOGGLE)
        runtime.device = self.load_device
        runtime.dtype = compute_dtype(self)
        return runtime

    def own_runtime(self) -> Runtime:
        """For work outside a sampler, while the meta model's may be serving another branch."""
        return self.prepare(Runtime(self.runtime.source, self.load_device, compute_dtype(self)))

    def model_size(self) -> int:
        dtype, recipe = compute_dtype(self), self.recipe
        return self._small_size() + sum(layer.options(recipe, dtype)[-1].size for layer in self.model.linears)

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        try:
            return super().partially_load(*args, **kwargs)
        except BaseException:  # Cancel is no Exception, and ComfyUI no longer tracks what is loaded at this point
            self.detach()
            raise

    def patch_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """ComfyUI calls this before every use, loaded or not."""
        check_loadable(self)
        quantization = self.recipe.quantization
        if quantization and MATMUL_KERNELS[quantization.kernel] not in kernels_for(self.load_device):
            raise WanSprintError(f"This model was quantized for another device than {self.load_device}. {SELECT_FIRST}")
        self.prepare(self.runtime)
        self._stream_the_rest()
        self.reporter.repeat()
        self.report_left_out()
        return super().patch_model(*args, **kwargs)

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        started, before = time.perf_counter(), self.loaded_size()
        self._load_small_tensors()
        self._load_linears(float("inf") if full_load else lowvram_model_memory)
        self.model.device, self.model.current_weight_patches_uuid = self.load_device, self.patches_uuid
        self._count_loaded()
        if self.loaded_size() > before:
            comfy.model_management.soft_empty_cache()
            self._report_load(time.perf_counter() - started)
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)
        self.apply_hooks(self.forced_hooks, force_apply=True)

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, force_patch_weights: bool = False
    ) -> int:
        freed = 0
        for layer in reversed(self._keeping_order()):
            if freed < memory_to_free:
                freed += layer.held.size
                layer.drop()
        self._count_loaded()
        return freed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        """Unloading drops the results. The source is the only copy."""
        super().unpatch_model(None, unpatch_weights=False)
        if not unpatch_weights:
            return
        for layer in self.model.linears:
            layer.drop()
        _empty(self.model)
        self._stream_the_rest()
        self.runtime.patches = {}
        self.model.device, self.model.current_weight_patches_uuid = self.offload_device, None
        self.model.model_loaded_weight_memory, self.model.model_lowvram = 0, False

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """For the merge nodes."""
        source = self.runtime.source
        keys = {source.prefix + name: name for name in self.meta_tensors()}
        return {
            key: [source.for_merging(name), *self.patches.get(key, [])]
            for key, name in keys.items()
            if key.startswith(filter_prefix or "")
        }

    def fused_weights(self, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
        """In RAM, for stock's save nodes, which have loaded this model. One at a time, since no card holds them all."""
        text = "A stock save node writes the fused weights unquantized, all of them held in RAM."
        self.reporter.say(Topic.QUANTIZE, text)
        return {name: weight.qdata.cpu() for name in dtypes for weight in self.runtime.convert([(name, dtypes[name])])}

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> ModelPatcher:
        """ComfyUI's own error would blame the loader, and Select Model Device would only log it and go on."""
        raise WanSprintError(f"A WanSprint model cannot be copied to another card. {SELECT_FIRST} {NO_CFG_SPLIT}")

    def patch_hook_weight_to_device(self, *args: Any, **kwargs: Any) -> None:
        raise WanSprintError(HOOK_LORAS)

    def report_left_out(self) -> None:
        prefix, shapes = self.runtime.source.prefix, self.shapes()
        patches = [(name, patch) for name in shapes for patch in self.patches.get(prefix + name, ())]
        kinds = {
            "Another loader's LoRA has the wrong size for": {n for n, patch in patches if misfits(patch, shapes[n])},
            "Another node patches": {name for name, patch in patches if stock_skips(prefix + name, patch)},
        }
        for start, names in kinds.items():
            if names:
                text = f"{start} {len(names)} weights, such as {min(names)}. They are left out, as in stock ComfyUI."
                self.reporter.say(Topic.FUSE, text, Code.PATCH_LEFT_OUT)

    def _small_size(self) -> int:
        return sum(table[key].nbytes for _, table, key in self.model.small_tensors)

    def _load_small_tensors(self) -> None:
        absent = [(name, table, key) for name, table, key in self.model.small_tensors if table[key].is_meta]
        converted = self.runtime.convert((name, table[key].dtype) for name, table, key in absent)
        for (_, table, key), result in zip(absent, converted, strict=True):
            table[key] = torch.nn.Parameter(result.qdata, False)

    def _load_linears(self, budget: float) -> None:
        runtime, layers = self.runtime, self._keeping_order()
        plan = plan_residency(
            [layer.options(self.recipe, runtime.dtype) for layer in layers], budget - self._small_size()
        )
        moving: dict[Residency, list[Linear]] = {residency: [] for residency in Residency}
        for layer, residency in zip(layers, plan, strict=True):
            if layer.held.residency is not residency:
                layer.drop()
                moving[residency].append(layer)
        qdata = [[runtime.source.spec(*layer.wanted).source] for layer in moving[Residency.PACKED]]
        with closing(upload_ahead(qdata, runtime.device, runtime.pinned)) as uploads:
            for layer, [source], [arrived] in zip(moving[Residency.PACKED], qdata, uploads, strict=True):
                comfy.model_management.throw_exception_if_processing_interrupted()
                runtime.packed[layer.key] = arrived if arrived.device == source.device else arrived.clone()
        with closing(runtime.convert(layer.wanted for layer in moving[Residency.READY])) as converted:
            for layer, weight in zip(moving[Residency.READY], converted, strict=True):
                comfy.model_management.throw_exception_if_processing_interrupted()
                layer.resident = weight

    def _keeping_order(self) -> list[Linear]:
        return sorted(self.model.linears, key=lambda layer: keeping_rank(layer.name))

    def _stream_the_rest(self) -> None:
        self.runtime.stream([layer.wanted for layer in self.model.linears if layer.resident is None])

    def _count_loaded(self) -> None:
        self._stream_the_rest()
        layers, runtime = self.model.linears, self.runtime
        self.model.model_loaded_weight_memory = self._small_size() + sum(layer.held.size for layer in layers)
        best = (layer.options(runtime.recipe, runtime.dtype)[-1].residency for layer in layers)
        self.model.model_lowvram = any(
            layer.held.residency is not residency for layer, residency in zip(layers, best, strict=True)
        )

    def _report_load(self, seconds: float) -> None:
        text = f"Loaded {self.loaded_size() / 2**30:.2f} GiB onto {self.load_device} in {seconds:.2f} s."
        layers = self.model.linears
        if packed := len(self.runtime.packed):
            text += f" {packed} layers stay in the file's own format there, and are decoded in each step."
        if absent := [layer for layer in layers if layer.held.residency is Residency.NOTHING]:
            rest = sum(layer.options(self.recipe, self.runtime.dtype)[0].size for layer in absent) / 2**30
            text += f" The other {rest:.2f} GiB do not fit, and are streamed in each step."
        self.reporter.say(Topic.QUANTIZE, text)
