"""The patcher of our MODEL and CLIP. Loading converts each weight as the recipe says, and unloading drops them."""

import logging
import time
import uuid
import weakref
from collections.abc import Collection, Mapping
from contextlib import closing
from types import MethodType
from typing import Any, ClassVar

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ....wansprint.engine.recipe import Recipe
from ....wansprint.engine.reporter import Level, Message, Topic
from ....wansprint.kernels.matmul import MATMUL_KERNELS, kernels_for
from ....wansprint.util.codes import Code
from ....wansprint.util.errors import WanSprintError
from ....wansprint.util.switches import torch_defaults
from ....wansprint.weights.convert import allocated
from ....wansprint.weights.streaming import Residency, keeping_rank, plan_residency
from ....wansprint.weights.upload import upload_ahead
from ..compat.changes import Options
from ..compat.patches import are_same, compute_dtype, misfits, stock_skips
from ..compat.refusals import NO_CFG_SPLIT, NO_TRAINING, SELECT_FIRST, check_loadable
from ..compat.xformers import TOGGLE
from ..ui.node_reporter import NodeReporter
from . import tensors
from .lazy_weight import WeightCopy
from .linear import Linear
from .runtime import Runtime

RECIPE, REPORTER = "wansprint.recipe", "wansprint.reporter"
HALF_CHANGED = uuid.uuid4()
"""In place of the loaded patches' id while weights are converted again. While it stands, all is loaded anew."""


def _forget_own_method(model: torch.nn.Module, key: str) -> None:
    """ComfyUI undoes a method's patch by storing the class's on the instance, where it would hide a later patch."""
    path, _, name = key.rpartition(".")
    owner = comfy.utils.get_attr(model, path) if path else model
    if getattr(vars(owner).get(name), "__func__", None) is getattr(type(owner), name, owner):
        delattr(owner, name)


def _changed(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str) -> set[str]:
    """The weights whose patches differ."""
    keys = (key for key in {*before, *now} if isinstance(key, str))
    return {key.removeprefix(prefix) for key in keys if not are_same(before.get(key), now.get(key))}


class MetaPatcher(ModelPatcher):
    """A stock patcher over a meta model: a private copy of a module, whose linear weights are lazy."""

    roots: ClassVar["weakref.WeakValueDictionary[int, MetaPatcher]"] = weakref.WeakValueDictionary()
    """One for each loaded file, so that our branches replace each other in VRAM as stock clones do."""
    object_patches: dict[str, Any]
    patches_uuid: uuid.UUID

    @property
    def recipe(self) -> Recipe:
        return self.attachments.get(RECIPE, Recipe())

    @property
    def reporter(self) -> NodeReporter:
        return self.attachments.get(REPORTER) or NodeReporter()

    @property
    def runtime(self) -> Runtime:
        return self.model.runtime

    @property
    def options(self) -> Options:
        return self.model_options.get("transformer_options", {})

    def note(self, topic: Topic, text: str, level: Level = logging.INFO) -> None:
        """On the node that is running, now and whenever this model is used."""
        self.set_attachments(REPORTER, self.reporter.with_note(Message(topic, text, level)))

    def meta_tensors(self) -> dict[str, Tensor]:
        """Every tensor by name, for its shape and dtype only."""
        return self.model.lazy_weights

    def shapes(self) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self.meta_tensors().items()}

    def prepare(self, runtime: Runtime) -> Runtime:
        """Sets it up for this branch."""
        runtime.recipe = self.recipe
        runtime.reporter = self.reporter
        runtime.patches, runtime.replaced = self.patches, tensors.replaced_tensors(self.model, self.object_patches)
        runtime.toggle = self.attachments.get(TOGGLE)
        runtime.device = self.load_device
        runtime.dtype = compute_dtype(self)
        return runtime

    def own_runtime(self) -> Runtime:
        """For work outside a sampler, while the meta model's may be serving another branch."""
        return self.prepare(Runtime(self.runtime.source, self.load_device, compute_dtype(self)))

    def model_size(self) -> int:
        dtype, recipe = compute_dtype(self), self.recipe
        return self.model.small_size + sum(layer.options(recipe, dtype)[-1].size for layer in self.model.linears)

    @torch_defaults()
    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        """For other patches ComfyUI would unload it all. `patch_model` converts only the weights that they change."""
        runtime = self.runtime
        formats = (self.recipe.quantization, compute_dtype(self), self.load_device)
        if runtime.is_loaded and runtime.loaded_version != runtime.source.version:
            self.model.current_weight_patches_uuid = HALF_CHANGED
        runtime.loaded_version = runtime.source.version
        is_whole = runtime.is_loaded and self.model.current_weight_patches_uuid != HALF_CHANGED
        if is_whole and formats == (runtime.recipe.quantization, runtime.dtype, runtime.device):
            # ComfyUI then still calls `load`, and with it other nodes' callbacks.
            self.model.model_lowvram |= self.model.current_weight_patches_uuid != self.patches_uuid
            self.model.current_weight_patches_uuid = self.patches_uuid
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
        before, now = self.runtime.replaced, self.prepare(self.runtime).replaced
        replaced = {name for name in {*before, *now} if before.get(name) is not now.get(name)}
        for name in replaced:
            self.runtime.packed.pop(name, None)
        if self.runtime.is_loaded:
            tensors.unpark(self.model)
        self._convert_again(replaced)
        self._follow_patches()
        self._follow_hooks()
        if replaced and self.runtime.is_loaded:
            self._count_loaded()
        self._stream_the_rest()
        self.reporter.repeat()
        self.report_left_out()
        patches, sources = self.object_patches, tensors.tensor_patches(self.model, self.object_patches)
        self.object_patches = {key: patch for key, patch in patches.items() if key not in sources}
        try:
            return super().patch_model(*args, **kwargs)
        finally:
            self.object_patches = patches

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        started, before = time.perf_counter(), self.loaded_size()
        self.runtime.is_loaded = True
        tensors.load_small_tensors(self.model)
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
        methods = [key for key, original in self.object_patches_backup.items() if isinstance(original, MethodType)]
        super().unpatch_model(None, unpatch_weights=False)
        for key in methods:
            _forget_own_method(self.model, key)
        if not unpatch_weights:
            return
        tensors.unload(self.model)
        self._stream_the_rest()
        self.current_hooks = None
        vars(self.runtime).update(patches={}, loaded_patches={}, hooked={}, replaced={}, is_loaded=False)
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

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("force_deepcopy"):
            raise WanSprintError(NO_TRAINING)
        return super().clone(*args, **kwargs)

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> ModelPatcher:
        """ComfyUI's own error would blame the loader, and Select Model Device would only log it and go on."""
        raise WanSprintError(f"A WanSprint model cannot be copied to another card. {SELECT_FIRST} {NO_CFG_SPLIT}")

    def get_model_object(self, name: str) -> Any:
        """A weight is the file's, whichever branch is loaded."""
        found, key = super().get_model_object(name), name.removeprefix(self.runtime.source.prefix)
        if name in self.object_patches or key not in self.meta_tensors():
            return found
        clean = Runtime(self.runtime.source, self.load_device, self.runtime.dtype)
        lazy = self.model.lazy_weights[key]
        return torch.nn.Parameter(WeightCopy.of(clean.read(key, lazy.dtype, torch.device("cpu")), lazy), False)

    def patch_weight_to_device(self, key: str, device_to: Any = None, *_: Any, **__: Any) -> Tensor:
        """It only gives the patched weight. Loading has patched the module, or will."""
        name = key.removeprefix(self.runtime.source.prefix)
        return self.own_runtime().read(name, self.meta_tensors()[name].dtype, torch.device(device_to or "cpu"))

    def add_hook_patches(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Each sampling adds them again, which is no reason to load anew."""
        loaded_as = self.patches_uuid
        added = super().add_hook_patches(*args, **kwargs)
        self.patches_uuid = loaded_as
        return added

    def apply_hooks(self, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI calls this before each call of the model."""
        options = super().apply_hooks(*args, **kwargs)
        self._follow_hooks()
        return options

    def patch_hooks(self, hooks: Any) -> None:
        """Between two keyframes ComfyUI takes all hooks off. The weights change only once they are needed."""
        self.current_hooks = hooks
        if hooks is not None:
            self._follow_hooks()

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
        if lost := {name for name, _ in patches}.intersection(tensors.replaced_layers(self.model, self.object_patches)):
            raise WanSprintError(
                f"Another node replaces the layer of {min(lost)}, and WanSprint cannot add a LoRA to that node's "
                "layer. Use that node without WanSprint's nodes, or without LoRAs."
            )

    def _follow_patches(self) -> None:
        runtime = self.runtime
        names = _changed(runtime.loaded_patches, self.patches, runtime.source.prefix) if runtime.is_loaded else set()
        self._convert_again(names)
        runtime.loaded_patches = {key: list(patches) for key, patches in self.patches.items()}
        if names:
            count = sum(layer.key in names for layer in self.model.linears)
            text = f"The LoRAs have changed in {count} of {len(self.model.linears)} layers, which are converted again."
            self.reporter.say(Topic.QUANTIZE, text)

    def _follow_hooks(self) -> None:
        runtime = self.runtime
        before, runtime.hooked = runtime.hooked, self.get_combined_hook_patches(self.current_hooks)
        self._convert_again(_changed(before, runtime.hooked, runtime.source.prefix))

    def _convert_again(self, names: Collection[str]) -> None:
        if names and self.runtime.is_loaded:
            loaded_as = self.model.current_weight_patches_uuid
            self.model.current_weight_patches_uuid = HALF_CHANGED
            tensors.convert_again(self.model, names)
            self.model.current_weight_patches_uuid = loaded_as

    def _load_linears(self, budget: float) -> None:
        runtime, layers = self.runtime, self._keeping_order()
        plan = plan_residency(
            [layer.options(self.recipe, runtime.dtype) for layer in layers], budget - self.model.small_size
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
        for layer in (layer for layer in moving[Residency.READY] if layer.can_wait):
            layer.room = allocated(runtime.spec(*layer.wanted), runtime.device)
        at_once = [layer for layer in moving[Residency.READY] if not layer.can_wait]
        with closing(runtime.convert(layer.wanted for layer in at_once)) as converted:
            for layer, weight in zip(at_once, converted, strict=True):
                comfy.model_management.throw_exception_if_processing_interrupted()
                layer.resident = weight

    def _keeping_order(self) -> list[Linear]:
        return sorted(self.model.linears, key=lambda layer: keeping_rank(layer.name))

    def _stream_the_rest(self) -> None:
        self.runtime.stream([layer.wanted for layer in self.model.linears if layer.resident is None])

    def _count_loaded(self) -> None:
        self._stream_the_rest()
        layers, runtime = self.model.linears, self.runtime
        self.model.model_loaded_weight_memory = self.model.small_size + sum(layer.held.size for layer in layers)
        best = (layer.options(runtime.recipe, runtime.dtype)[-1].residency for layer in layers)
        self.model.model_lowvram = any(
            layer.held.residency is not residency for layer, residency in zip(layers, best, strict=True)
        )

    def _report_load(self, seconds: float) -> None:
        layers = self.model.linears
        when = "during the first step" if any(layer.room for layer in layers) else f"in {seconds:.2f} s"
        text = f"Loaded {self.loaded_size() / 2**30:.2f} GiB onto {self.load_device} {when}."
        if packed := len(self.runtime.packed):
            text += f" {packed} layers stay in the file's own format there, and are decoded in each step."
        if absent := [layer for layer in layers if layer.held.residency is Residency.NOTHING]:
            rest = sum(layer.options(self.recipe, self.runtime.dtype)[0].size for layer in absent) / 2**30
            text += f" The other {rest:.2f} GiB do not fit, and are streamed in each step."
        self.reporter.say(Topic.QUANTIZE, text)
