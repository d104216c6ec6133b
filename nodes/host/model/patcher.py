"""The patcher of our MODEL and CLIP. It translates ComfyUI's calls to load, patch and unload into the store's."""

import logging
import math
import time
import uuid
import weakref
from dataclasses import replace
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
from ....wansprint.quant.table import kernel_named
from ....wansprint.util.codes import Code
from ....wansprint.util.errors import WanSprintError
from ....wansprint.util.switches import torch_defaults
from ....wansprint.weights.plan import AnyQuantization, WeightPlan
from ....wansprint.weights.store import WeightStore
from ..compat.changes import Options
from ..compat.patches import compute_dtype, misfits, stock_skips
from ..compat.refusals import NO_CFG_SPLIT, NO_TRAINING, SELECT_FIRST, check_loadable
from ..ui.node_reporter import NodeReporter
from .comfy_host import pinned_memory
from .lazy_weight import WeightCopy
from .meta_model import MetaModel
from .source import ComfyPatches

RECIPE = "wansprint.recipe"
REPORTER = "wansprint.reporter"


def _forget_own_method(model: torch.nn.Module, key: str) -> None:
    """ComfyUI undoes a method's patch by storing the class's on the instance, where it would hide a later patch."""
    path, _, name = key.rpartition(".")
    owner = comfy.utils.get_attr(model, path) if path else model
    if getattr(vars(owner).get(name), "__func__", None) is getattr(type(owner), name, owner):
        delattr(owner, name)


class MetaPatcher(ModelPatcher):
    """A stock patcher over a meta model."""

    roots: ClassVar["weakref.WeakValueDictionary[int, MetaPatcher]"] = weakref.WeakValueDictionary()
    """There is one for each loaded file, so that our branches replace each other in VRAM as stock clones do."""
    object_patches: dict[str, Any]
    patches_uuid: uuid.UUID
    loads_lazily = False
    """Whether a sampler is about to run, whose first step can bring in each block while the one before computes."""
    vram_limit = math.inf
    """The most bytes to load, where the job's other models keep a share of the card."""

    @property
    def meta(self) -> MetaModel:
        return self.model.wansprint

    @property
    def store(self) -> WeightStore:
        """The store of whichever branch is loaded."""
        return self.meta.branch.store

    @property
    def recipe(self) -> Recipe:
        return self.attachments.get(RECIPE, Recipe())

    @property
    def quantization(self) -> AnyQuantization:
        return self.recipe.quantization

    @property
    def plan(self) -> WeightPlan:
        return self.meta.plan(self.quantization, compute_dtype(self))

    @property
    def reporter(self) -> NodeReporter:
        stored = self.attachments.get(REPORTER) or NodeReporter()
        return NodeReporter(stored.notes, stored.optimize, self.recipe.set_by)

    @property
    def options(self) -> Options:
        return self.model_options.get("transformer_options", {})

    def change_recipe(self, **parts: Any) -> None:
        self.set_attachments(RECIPE, replace(self.recipe, **parts))
        if "quantization" in parts:
            self.patches_uuid = uuid.uuid4()  # it tells ComfyUI that the weights differ

    def note(self, topic: Topic, text: str, level: Level = logging.INFO) -> None:
        """Shows a message on the node that is running, now and whenever this model is used."""
        self.set_attachments(REPORTER, self.reporter.with_note(Message(topic, text, level)))

    def shapes(self) -> dict[str, torch.Size]:
        return {name: torch.Size(info.shape) for name, info in self.meta.source.tensors.items()}

    def weight_patches(self) -> ComfyPatches:
        prefix = self.meta.source.prefix
        return ComfyPatches.of(prefix, self.patches, self.meta.replaced_tensors(self.object_patches))

    def new_store(self, converts: bool = True) -> WeightStore:
        """Makes an empty store for this branch. The meta model's own may be serving another."""
        pinned = converts and pinned_memory.reserve(self.load_device)
        return self.meta.new_store(self.plan, self.load_device, self.weight_patches(), pinned)

    def model_size(self) -> int:
        return self.plan.size

    @torch_defaults()
    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        """Keeps ComfyUI from unloading everything for other patches. `patch_model` converts only what they change."""
        if self.store.is_loaded and self.store.serves(self.plan, self.load_device):
            # ComfyUI then still calls `load`, and with it other nodes' callbacks.
            self.model.model_lowvram |= self.model.current_weight_patches_uuid != self.patches_uuid
            self.model.current_weight_patches_uuid = self.patches_uuid
        elif self.store.is_loaded:
            self.model.current_weight_patches_uuid = uuid.uuid4()  # so that ComfyUI unloads it first
        try:
            return super().partially_load(*args, **kwargs)
        except BaseException:  # Cancel is no Exception, and ComfyUI no longer tracks what is loaded at this point
            self.detach()
            raise

    def patch_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """ComfyUI calls this before every use, loaded or not."""
        check_loadable(self)
        quantization = self.recipe.quantization
        if quantization and not kernel_named(quantization.kernel)[1].runs_on(self.load_device):
            raise WanSprintError(f"This model was quantized for another device than {self.load_device}. {SELECT_FIRST}")
        if self.store.is_loaded and self.store.serves(self.plan, self.load_device):
            self._follow_patches()
        else:
            self.meta.use(self.new_store())
        self._follow_hooks()
        is_due = self.model.model_lowvram  # `partially_load` sets it to have `load` called
        self._count_loaded()
        self.model.model_lowvram |= is_due
        self.reporter.repeat()
        self.report_left_out()
        patches = self.object_patches
        in_store = self.meta.tensor_patches(patches)
        self.object_patches = {key: patch for key, patch in patches.items() if key not in in_store}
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
        started = time.perf_counter()
        before = self.loaded_size()
        self.store.load(min(math.inf if full_load else lowvram_model_memory, self.vram_limit), self.loads_lazily)
        self.meta.show_loaded()
        self.model.device = self.load_device
        self.model.current_weight_patches_uuid = self.patches_uuid
        self._count_loaded()
        if self.loaded_size() > before:
            comfy.model_management.soft_empty_cache()
            self.reporter.say(Topic.QUANTIZE, self.store.describe_load(time.perf_counter() - started))
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)
        self.apply_hooks(self.forced_hooks, force_apply=True)

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, force_patch_weights: bool = False
    ) -> int:
        freed = self.store.unload(memory_to_free)
        self._count_loaded()
        return freed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        """Unloading drops the converted weights. The source is the only copy."""
        methods = [key for key, original in self.object_patches_backup.items() if isinstance(original, MethodType)]
        super().unpatch_model(None, unpatch_weights=False)
        for key in methods:
            _forget_own_method(self.model, key)
        if unpatch_weights:
            self.meta.use(self.meta.new_store(self.store.plan, self.store.device))
            self._count_loaded()
            self.current_hooks = None
            self.model.device = self.offload_device
            self.model.current_weight_patches_uuid = None

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """Gives the merge nodes each weight with its patches."""
        source = self.meta.source
        keys = {source.prefix + name: name for name in source.tensors}
        return {
            key: [source.for_merging(name), *self.patches.get(key, [])]
            for key, name in keys.items()
            if key.startswith(filter_prefix or "")
        }

    def fused_weights(self, dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
        """Gives stock's save nodes the weights in RAM. They are converted one by one, since no card holds them all."""
        text = "A stock save node writes the fused weights unquantized, all of them held in RAM."
        self.reporter.say(Topic.QUANTIZE, text)
        return {name: self.store.read(name, dtype, self.store.device).cpu() for name, dtype in dtypes.items()}

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("force_deepcopy"):
            raise WanSprintError(NO_TRAINING)
        return super().clone(*args, **kwargs)

    def deepclone_multigpu(self, *args: Any, **kwargs: Any) -> ModelPatcher:
        """ComfyUI's own error would blame the loader, and Select Model Device would only log it and go on."""
        raise WanSprintError(f"A WanSprint model cannot be copied to another card. {SELECT_FIRST} {NO_CFG_SPLIT}")

    def get_model_object(self, name: str) -> Any:
        """Gives a weight as the file has it, whichever branch is loaded."""
        found = super().get_model_object(name)
        key = name.removeprefix(self.meta.source.prefix)
        if name in self.object_patches or key not in self.meta.lazy_weights:
            return found
        lazy = self.meta.lazy_weights[key]
        values = self.meta.new_store(self.store.plan, self.load_device).read(key, lazy.dtype, torch.device("cpu"))
        return torch.nn.Parameter(WeightCopy.of(values, lazy), False)

    def patch_weight_to_device(self, key: str, device_to: Any = None, *_: Any, **__: Any) -> Tensor:
        """Only returns the patched weight. Loading has patched the module, or will."""
        name = key.removeprefix(self.meta.source.prefix)
        dtype = self.meta.lazy_weights[name].dtype
        return self.new_store(converts=False).read(name, dtype, torch.device(device_to or "cpu"))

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
        """Applies hooks. ComfyUI takes all off between two keyframes, and that alone converts no weight."""
        self.current_hooks = hooks
        if hooks is not None:
            self._follow_hooks()

    def report_left_out(self) -> None:
        prefix = self.meta.source.prefix
        shapes = self.shapes()
        patches = [(name, patch) for name in shapes for patch in self.patches.get(prefix + name, ())]
        kinds = {
            "Another loader's LoRA has the wrong size for": {n for n, patch in patches if misfits(patch, shapes[n])},
            "Another node patches": {name for name, patch in patches if stock_skips(prefix + name, patch)},
        }
        for start, names in kinds.items():
            if names:
                text = f"{start} {len(names)} weights, such as {min(names)}. They are left out, as in stock ComfyUI."
                self.reporter.say(Topic.FUSE, text, Code.PATCH_LEFT_OUT)
        lost = {name for name, _ in patches}.intersection(self.meta.replaced_layers(self.object_patches))
        if lost:
            raise WanSprintError(
                f"Another node replaces the layer of {min(lost)}, and WanSprint cannot add a LoRA to that node's "
                "layer. Use that node without WanSprint's nodes, or without LoRAs."
            )

    @property
    def _loaded_patches(self) -> ComfyPatches:
        assert isinstance(self.store.patches, ComfyPatches)
        return self.store.patches

    def _follow_patches(self) -> None:
        loaded = self._loaded_patches
        wanted = replace(self.weight_patches(), hooked=loaded.hooked)
        changed = self._update(wanted) - wanted.replaced_differently(loaded)
        if changed:
            linears = self.plan.linears
            count = len(changed.intersection(linears))
            text = f"The LoRAs have changed in {count} of {len(linears)} layers, which are converted again."
            self.reporter.say(Topic.QUANTIZE, text)

    def _follow_hooks(self) -> None:
        hooked = self.get_combined_hook_patches(self.current_hooks)
        wanted = self._loaded_patches.with_hooks(hooked)
        if wanted.differing(self._loaded_patches):
            self._update(wanted)

    def _update(self, patches: ComfyPatches) -> set[str]:
        changed = self.store.update(patches, self.loads_lazily)
        self.meta.forget_reads(changed)
        self.meta.show_loaded()
        return changed

    def _count_loaded(self) -> None:
        self.meta.branch.restart_call()
        self.model.model_loaded_weight_memory = self.store.loaded_size
        self.model.model_lowvram = self.store.is_loaded and not self.store.is_whole
