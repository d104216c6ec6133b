"""The LoRAs of an optimized transformer. Changing them converts its weights again, and compiles nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine.recipe import report_fusion
from ..engine.reporter import Reporter
from ..lora.file import LoraFile
from ..lora.request import Fusion
from ..util.errors import WanSprintError
from ..util.switches import torch_defaults
from ..wan.names import to_diffusers
from ..weights.convert import convert_all
from ..weights.source import Patches
from ..weights.store import FLAT, WeightStore
from .selection import Selection
from .source import READING, Digest, SourceFiles, digest_of
from .transformer import our_blocks


class FusedLoras:
    """The LoRAs that a transformer has, and is to get. It holds no module, so a model is freed at once.

    A selection is checked at once and fused before the next call, so that several in a row cost one conversion.
    """

    def __init__(self, source: SourceFiles, store: WeightStore, selection: Selection) -> None:
        """The model's weights have that selection, or are about to get it."""
        self.source = source
        self.store = store
        self.selection = selection
        self.fusion = selection.fusion()
        store.update(Patches(self.fusion.deltas))
        self._done: tuple[Fusion, float] | None = self.fusion, 1.0
        self._unwritten: set[str] = set()
        """The weights that the store has changed, and the model's parameters not yet."""
        self._written: dict[str, Digest | None] = {}
        """The digests of the stock parameters that we have written. One that is being written has None."""

    def note_written(self, model: Any) -> None:
        """Records the stock parameters as `optimize` has left them."""
        homes = {name: _home(model, name) for name in {*self.fusion.deltas, *self.source.scaled_names}}
        self._written = {name: digest_of(home) for name, home in homes.items() if home is not None}

    def checked(self, model: Any, selection: Selection, reporter: Reporter) -> Fusion:
        """Returns what a selection would fuse. It raises all that can be known, and changes nothing."""
        fusion = report_fusion(selection.fusion(), reporter)
        fusion.check_no_control(self.source.shapes)
        stale = self._stale(Patches(fusion.deltas))
        if stale:
            with self._changing(model, stale):
                pass  # entering it makes the checks
        return fusion

    def apply(self, model: Any, scale: float = 1.0) -> None:
        """Fuses the selection. If that is cut short the next call goes on, so a model never runs half changed."""
        if self._done and self._done[0] is self.fusion and self._done[1] == scale:
            return
        with READING, torch.inference_mode(False), torch.no_grad(), torch_defaults():
            fusion = self.fusion
            self._done = None
            deltas = {
                name: tuple(replace(each, strength=each.strength * scale) for each in some if scale)
                for name, some in fusion.deltas.items()
            }
            patches = Patches(deltas)
            stale = self._stale(patches)
            if stale:
                with self._changing(model, stale):
                    self._unwritten = stale
                    self.store.update(patches)
                    self._write(model)
            self._done = fusion, scale

    def _stale(self, patches: Patches) -> set[str]:
        return self._unwritten | patches.differing(self.store.patches)

    @contextmanager
    def _changing(self, model: Any, stale: set[str]) -> Iterator[None]:
        """Opens the files, once it is sure that these weights can be converted again."""
        _check_changeable(model, self.source.name)
        with self.source.opened():
            self._check_unedited(model, stale)
            yield

    def _write(self, model: Any) -> None:
        groups = {id(group): group for module in model.modules() for group in _offload_groups(module)}
        pinned = {weight: copy for group in groups.values() for weight, copy in group.cpu_param_dict.items()}
        for block in our_blocks(model):
            own = block.state.engine.config.block_shapes
            names = {block.prefix + name for name in own}
            if names & self._unwritten:
                _store(block, FLAT, self.store.pack(block.prefix, own), pinned)
                self._unwritten -= names
        for name in sorted(self._unwritten):
            [weight] = convert_all([self.store.conversion(name)], self.store.device)
            path, _, own_name = to_diffusers(name).rpartition(".")
            self._written[name] = None
            _store(model.get_submodule(path), own_name, weight.values, pinned)
            self._written[name] = digest_of(weight.values)
            self._unwritten.remove(name)

    def _check_unedited(self, model: Any, stale: set[str]) -> None:
        """Refuses where converting these weights again would undo an edit."""
        for name in sorted(stale):
            home = _home(model, name)
            expected = self._written.get(name, self.source.digests[name])
            if home is not None and expected and home.dtype == expected.dtype and digest_of(home) != expected:
                raise WanSprintError(
                    f"The LoRAs of {self.source.name} cannot change, since that would undo an edit of "
                    f"{to_diffusers(name)}. Save the edited model, and load it from there."
                )


def _home(model: Any, name: str) -> Tensor | None:
    """Returns a parameter's values, wherever offload keeps them, or None if it is inside one of our blocks."""
    path, _, own = to_diffusers(name).rpartition(".")
    try:
        module = model.get_submodule(path)
        return next((kept[own] for kept in _offloaded_weights(module)), module.get_parameter(own))
    except AttributeError:
        return None


def in_memory(file: LoraFile) -> LoraFile:
    """Copies a LoRA out of its file. Each later change needs it, and a service may meanwhile overwrite the file."""
    return replace(file, tensors={key: tensor.detach().to("cpu", copy=True) for key, tensor in file.tensors.items()})


def _check_changeable(model: Any, name: str) -> None:
    for module in model.modules():
        if has_peft_layers(module):
            cause = "PEFT's layers are around its own. Call unload_lora_weights() first"
        elif hasattr(module, "to_qkv") or hasattr(module, "to_kv"):
            cause = "its projections are fused. Call unfuse_qkv_projections() first"
        elif any(group.offload_to_disk_path for group in _offload_groups(module)) or not _is_in_ram(module):
            cause = "its weights are offloaded to disk. Offload them to RAM"
        else:
            continue
        raise WanSprintError(f"The fused LoRAs of {name} cannot change while {cause}.")


def has_peft_layers(module: torch.nn.Module) -> bool:
    return hasattr(module, "base_layer")


def _is_in_ram(module: torch.nn.Module) -> bool:
    """Tells offload to RAM from offload to disk, from which accelerate reads a new tensor each time."""
    names = [name for name, _ in module.named_parameters(recurse=False)][:1]
    return all(kept[name] is kept[name] for kept in _offloaded_weights(module) for name in names)


def _offloaded_weights(module: torch.nn.Module) -> list[Mapping[str, Tensor]]:
    """Finds the weights that sequential offload keeps out of the module. Its hook may be one of several."""
    hook = getattr(module, "_hf_hook", None)
    return [each.weights_map for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def _offload_groups(module: torch.nn.Module) -> list[Any]:
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    return [hook.group for hook in hooks.values() if hasattr(hook, "group")]


def _store(module: torch.nn.Module, name: str, values: Tensor, pinned: Mapping[Tensor, Tensor]) -> None:
    """Replaces a parameter's values wherever offload keeps them. Another model or a file may share the old memory."""
    parameter = module.get_parameter(name)
    homes = [kept[name] for kept in _offloaded_weights(module)] or [parameter]
    if parameter in pinned:  # group offload with streams loads from there, and leaves the parameter pointing to it
        homes = [pinned[parameter], *homes]
    for index, home in enumerate(homes):
        if not index or home.device != values.device:
            values = torch.empty_like(home, pin_memory=home.is_pinned()).copy_(values)
        home.data = values
