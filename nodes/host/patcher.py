"""The MODEL that our nodes return: a stock ModelPatcher over a shell, whose loading carries out the recipe."""

import logging
import time
from contextlib import closing
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ...wansprint.errors import WanSprintError
from ...wansprint.recipe import Recipe
from .linear import Linear
from .notes import Notes, Role
from .patches import misfits
from .programs import install_programs
from .refusals import HOOK_LORAS, check_loadable
from .runtime import Runtime
from .source import PREFIX, compute_dtype, dequantized
from .toggle import TOGGLE

RECIPE, NOTES = "wansprint.recipe", "wansprint.notes"


class SprintPatcher(ModelPatcher):
    @property
    def recipe(self) -> Recipe:
        return self.attachments.get(RECIPE, Recipe())

    @property
    def notes(self) -> Notes:
        return self.attachments.get(NOTES, Notes())

    @property
    def runtime(self) -> Runtime:
        return self.model.runtime

    def shapes(self) -> dict[str, torch.Size]:
        small = {name: table[key].shape for name, table, key in self.model.small_tensors}
        return small | {f"{layer.name}.weight": layer.weight.shape for layer in self.model.linears}

    def model_size(self) -> int:
        dtype = compute_dtype(self)
        return self._small_size() + sum(layer.size(self.recipe, dtype) for layer in self.model.linears)

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        try:
            return super().partially_load(*args, **kwargs)
        except BaseException:  # Cancel is no Exception, and ComfyUI no longer tracks what is loaded at this point
            self.detach()
            raise

    def patch_model(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """ComfyUI calls this before every sampling, loaded or not."""
        check_loadable(self)
        runtime = self.runtime
        runtime.recipe, runtime.notes, runtime.patches = self.recipe, self.notes, self.patches
        runtime.device, runtime.dtype = self.load_device, compute_dtype(self)
        runtime.toggle = self.attachments.get(TOGGLE)
        self.notes.repeat()
        self._report_misfits()
        install_programs(self.model.diffusion_model, runtime)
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
        self.model.model_sampling.to(self.load_device)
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
        for layer in reversed(self.model.linears):
            if layer.resident is not None and freed < memory_to_free:
                freed += layer.resident.nbytes
                layer.resident = None
        self._count_loaded()
        return freed

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        """Unloading drops the results. The source is the only copy."""
        super().unpatch_model(None, unpatch_weights=False)
        if not unpatch_weights:
            return
        for layer in self.model.linears:
            layer.resident = None
        for _, table, key in self.model.small_tensors:
            table[key] = torch.nn.Parameter(torch.empty_like(table[key], device="meta"), False)
        self.runtime.patches = {}
        self.model.device, self.model.current_weight_patches_uuid = self.offload_device, None
        self.model.model_loaded_weight_memory, self.model.model_lowvram = 0, False

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """For the ModelMerge nodes."""
        return {
            PREFIX + name: [(self.runtime.source.tensor(name), dequantized), *self.patches.get(PREFIX + name, [])]
            for name in self.shapes()
            if (PREFIX + name).startswith(filter_prefix or "")
        }

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """For ModelSave, which has loaded this MODEL: fused, and not quantized."""
        dtypes = {name: tensor.dtype for name, tensor in self.model.diffusion_model.state_dict().items()}
        fused = zip(dtypes, self.runtime.bring(dtypes.items()), strict=True)
        return self.model.state_dict_for_saving({name: w.values.cpu() for name, w in fused}, *args, **kwargs)

    def patch_hook_weight_to_device(self, *args: Any, **kwargs: Any) -> None:
        raise WanSprintError(HOOK_LORAS)

    def _small_size(self) -> int:
        return sum(table[key].nbytes for _, table, key in self.model.small_tensors)

    def _load_small_tensors(self) -> None:
        absent = [(name, table, key) for name, table, key in self.model.small_tensors if table[key].is_meta]
        brought = self.runtime.bring((name, table[key].dtype) for name, table, key in absent)
        for (_, table, key), result in zip(absent, brought, strict=True):
            table[key] = torch.nn.Parameter(result.values, False)

    def _load_linears(self, budget: float) -> None:
        self._count_loaded()
        room = budget - self.loaded_size()
        chosen: list[Linear] = []
        for layer in self.model.linears:
            if layer.resident is None and (size := layer.size(self.recipe, self.runtime.dtype)) <= room:
                room -= size
                chosen.append(layer)
        with closing(self.runtime.bring(layer.wanted for layer in chosen)) as brought:
            for layer, weight in zip(chosen, brought, strict=True):
                comfy.model_management.throw_exception_if_processing_interrupted()
                layer.resident = weight

    def _count_loaded(self) -> None:
        residents = [layer.resident for layer in self.model.linears if layer.resident is not None]
        self.model.model_loaded_weight_memory = self._small_size() + sum(weight.nbytes for weight in residents)
        self.model.model_lowvram = len(residents) < len(self.model.linears)

    def _report_load(self, seconds: float) -> None:
        text = f"Loaded {self.loaded_size() / 2**30:.2f} GiB onto {self.load_device} in {seconds:.2f} s."
        if self.model.model_lowvram:
            rest = (self.model_size() - self.loaded_size()) / 2**30
            text += f" The other {rest:.2f} GiB do not fit, and are loaded again in each step."
        self.notes.say(Role.QUANTIZE, text)

    def _report_misfits(self) -> None:
        left_out = [
            name
            for name, shape in self.shapes().items()
            if any(misfits(patch, shape) for patch in self.patches.get(PREFIX + name, ()))
        ]
        if left_out:
            text = f"Another loader's LoRA has the wrong size for {len(left_out)} weights, such as {left_out[0]}."
            self.notes.say(Role.FUSE, f"{text} They are left out, as in stock ComfyUI.", logging.WARNING)
