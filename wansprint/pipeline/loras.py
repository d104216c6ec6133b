"""The LoRAs of an optimized transformer. Changing them converts its weights again, and compiles nothing."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine.recipe import report_fusion
from ..engine.reporter import Reporter
from ..lora.delta import Delta
from ..lora.file import LoraFile
from ..lora.request import Fusion
from ..util.errors import WanSprintError
from ..util.switches import torch_defaults
from ..wan.names import to_diffusers
from ..weights.convert import WeightSpec, convert_all
from .selection import Selection
from .source import Digest, SourceFiles, digest_of
from .target import block_paths, check_fusion
from .transformer import SprintBlock

# A service may call one model from several threads.
CONVERTING = threading.Lock()
# What a weight has while it is being written.
UNKNOWN = (Delta(()),)

Deltas = Mapping[str, Sequence[Delta]]


class FusedLoras:
    """A selection is checked at once and fused before the next call, so that several in a row cost one conversion.

    It holds no module, so a model is freed at once.
    """

    def __init__(self, source: SourceFiles, device: torch.device, selection: Selection) -> None:
        """The model's weights have that selection, or are about to get it."""
        self.source, self.device = source, device
        self.selection, self.fusion = selection, selection.fusion()
        self._done: tuple[Fusion, float] | None = self.fusion, 1.0
        self._fused: dict[str, Sequence[Delta]] = dict(self.fusion.deltas)
        self._written: dict[str, Digest] = {}
        """Of the parameters that hold a LoRA and are not in one of our blocks, as they were left."""

    def note_written(self, model: Any) -> None:
        """Call it once `optimize` has changed the model."""
        self._written = {name: digest_of(home) for name in self._fused if (home := _home(model, name)) is not None}

    def checked(self, model: Any, selection: Selection, reporter: Reporter) -> Fusion:
        """It raises all that can be known, and changes nothing."""
        fusion = report_fusion(selection.fusion(), reporter)
        check_fusion(fusion, self.source.shapes)
        if stale := self._stale(fusion.deltas):
            self._sources(model, stale)
        return fusion

    def apply(self, model: Any, scale: float = 1.0) -> None:
        """If it is cut short, the next call goes on, so a model never runs half changed."""
        if self._done and self._done[0] is self.fusion and self._done[1] == scale:
            return
        with CONVERTING, torch.inference_mode(False), torch.no_grad(), torch_defaults():
            fusion, self._done = self.fusion, None
            deltas = {
                name: tuple(replace(each, strength=each.strength * scale) for each in some if scale)
                for name, some in fusion.deltas.items()
            }
            if stale := self._stale(deltas):
                specs = _with_deltas(self._sources(model, stale), deltas)
                groups = {id(group): group for module in model.modules() for group in _offload_groups(module)}
                pinned = {weight: copy for group in groups.values() for weight, copy in group.cpu_param_dict.items()}
                for names, module, own, values in _converted(model, specs, stale, self.device):
                    self._fused |= dict.fromkeys(names, UNKNOWN)
                    _store(module, own, values, pinned)
                    if not isinstance(module, SprintBlock):
                        self._written[names[0]] = digest_of(values)
                    self._fused |= {name: deltas.get(name, ()) for name in names}
            self._done = fusion, scale

    def read(self) -> dict[str, WeightSpec]:
        """Gives the model's weights from their files, with the LoRAs that are fused."""
        return _with_deltas(self.source.read(), self._fused)

    def _stale(self, deltas: Deltas) -> set[str]:
        names = {*deltas, *self._fused}
        return {name for name in names if _identity(deltas.get(name, ())) != _identity(self._fused.get(name, ()))}

    def _sources(self, model: Any, stale: set[str]) -> dict[str, WeightSpec]:
        """Refuses where converting the `stale` weights again would undo an edit."""
        _check_changeable(model, self.source.name)
        specs = self.source.read()
        for name in sorted(name for name in stale if self._fused.get(name) is not UNKNOWN):
            home, expected = _home(model, name), self._written.get(name, self.source.digests[name])
            if home is not None and home.dtype == expected.dtype and digest_of(home) != expected:
                raise WanSprintError(
                    f"The LoRAs of {self.source.name} cannot change, since that would undo an edit of "
                    f"{to_diffusers(name)}. Save the edited model, and load it from there."
                )
        return specs


def _with_deltas(specs: Mapping[str, WeightSpec], deltas: Deltas) -> dict[str, WeightSpec]:
    return {name: replace(spec, deltas=tuple(deltas.get(name, ()))) for name, spec in specs.items()}


def _home(model: Any, name: str) -> Tensor | None:
    """Gives a parameter's values, wherever offload keeps them, or None if it is inside one of our blocks."""
    path, _, own = to_diffusers(name).rpartition(".")
    try:
        module = model.get_submodule(path)
        return next((kept[own] for kept in _offloaded_weights(module)), module.get_parameter(own))
    except AttributeError:
        return None


def _converted(
    model: Any, specs: Mapping[str, WeightSpec], stale: set[str], device: torch.device
) -> Iterator[tuple[list[str], torch.nn.Module, str, Tensor]]:
    """One parameter at a time: the weights that it holds, its module, its name there, and its new values."""
    for path in block_paths(model):
        for block in (each for each in model.get_submodule(path).modules() if isinstance(each, SprintBlock)):
            engine = block.state.engine
            names = [f"{path}.{name}" for name in engine.config.block_shapes]
            if stale.intersection(names):
                layout, stale = block.state.flat_weights[engine.kind(block.index)], stale.difference(names)
                yield names, block, "flat", layout.pack(f"{path}.", specs, engine.device)
    for name in sorted(stale):
        [(values, *_)] = convert_all([specs[name]], device)
        path, _, own = to_diffusers(name).rpartition(".")
        yield [name], model.get_submodule(path), own, values


def in_memory(file: LoraFile) -> LoraFile:
    """It is needed again at each later change, and a service may meanwhile write another LoRA over its file."""
    return replace(file, tensors={key: tensor.detach().to("cpu", copy=True) for key, tensor in file.tensors.items()})


def _identity(deltas: Sequence[Delta]) -> list[object]:
    return [(*map(id, each.tensors), each.scale, each.strength) for each in deltas]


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
    """From a disk, accelerate reads a new tensor each time."""
    names = [name for name, _ in module.named_parameters(recurse=False)][:1]
    return all(kept[name] is kept[name] for kept in _offloaded_weights(module) for name in names)


def _offloaded_weights(module: torch.nn.Module) -> list[Mapping[str, Tensor]]:
    """Sequential offload keeps them out of the module. Its hook may be one of several."""
    hook = getattr(module, "_hf_hook", None)
    return [each.weights_map for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def _offload_groups(module: torch.nn.Module) -> list[Any]:
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    return [hook.group for hook in hooks.values() if hasattr(hook, "group")]


def _store(module: torch.nn.Module, name: str, values: Tensor, pinned: Mapping[Tensor, Tensor]) -> None:
    """Wherever offload keeps it. The old memory is not written to, since another model or a file may share it."""
    parameter = module.get_parameter(name)
    homes = [kept[name] for kept in _offloaded_weights(module)] or [parameter]
    if parameter in pinned:  # group offload with streams loads from there, and leaves the parameter pointing to it
        homes = [pinned[parameter], *homes]
    for index, home in enumerate(homes):
        if not index or home.device != values.device:
            values = torch.empty_like(home, pin_memory=home.is_pinned()).copy_(values)
        home.data = values
