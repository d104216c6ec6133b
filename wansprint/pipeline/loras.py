"""The LoRAs of an optimized transformer. Changing them converts its weights again, and compiles nothing."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..engine.recipe import report_fusion
from ..engine.reporter import Reporter
from ..lora.delta import Delta
from ..lora.file import LoraFile
from ..lora.request import Fusion, Lora, fusion_for
from ..util.errors import WanSprintError
from ..util.switches import torch_defaults
from ..wan.names import to_diffusers
from ..weights.convert import WeightSpec, convert_all
from .source import SourceFiles
from .target import block_paths, check_fusion
from .transformer import SprintBlock

# A service may call one model from several threads.
CONVERTING = threading.Lock()
# What a weight has while it is being written.
UNKNOWN = (Delta(()),)

Files = Sequence[tuple[Lora, LoraFile]]


@dataclass(frozen=True)
class Adapter:
    lora: Lora
    file: LoraFile
    is_active: bool = True
    is_loaded: bool = False
    """By diffusers' method, and not by ours."""


@dataclass(frozen=True)
class Selection:
    adapters: Mapping[str, Adapter]
    is_enabled: bool
    fusion: Fusion


class FusedLoras:
    """A selection is checked at once and fused before the next call, so that several in a row cost one conversion.

    It holds no module, so a model is freed at once.
    """

    def __init__(
        self, source: SourceFiles, expert: str | None, device: torch.device, files: Files, fusion: Fusion
    ) -> None:
        """The model's weights have `fusion`, which is that of the files."""
        self.source, self.expert, self.device = source, expert, device
        self.selection = Selection(named_adapters(files, expert), True, fusion)
        self._done: Selection | None = self.selection
        self._fused = dict(fusion.deltas)

    def with_more(self, files: Files, device: torch.device) -> "FusedLoras":
        """For a second `optimize`, after one that only fused."""
        files = [*((each.lora, each.file) for each in self.selection.adapters.values()), *files]
        return FusedLoras(self.source, self.expert, device, files, fusion_for(files, self.source.shapes, self.expert))

    def checked(self, model: Any, adapters: Mapping[str, Adapter], is_enabled: bool, reporter: Reporter) -> Selection:
        """It raises all that can be known, and changes nothing."""
        files = [(each.lora, each.file) for each in adapters.values() if each.is_active and is_enabled]
        fusion = report_fusion(fusion_for(files, self.source.shapes, self.expert), reporter)
        check_fusion(fusion, self.source.shapes)
        if self._stale(fusion):
            self._sources(model)
        return Selection(adapters, is_enabled, fusion)

    def apply(self, model: Any) -> None:
        """If it is cut short, the next call goes on, so a model never runs half changed."""
        if self._done is self.selection:
            return
        with CONVERTING, torch.inference_mode(False), torch.no_grad(), torch_defaults():
            selection, self._done = self.selection, None
            deltas = selection.fusion.deltas
            if stale := self._stale(selection.fusion):
                specs = _with_deltas(self._sources(model), selection.fusion)
                groups = {id(group): group for module in model.modules() for group in _offload_groups(module)}
                pinned = {weight: copy for group in groups.values() for weight, copy in group.cpu_param_dict.items()}
                for names, module, own, values in _converted(model, specs, stale, self.device):
                    self._fused |= dict.fromkeys(names, UNKNOWN)
                    _store(module, own, values, pinned)
                    self._fused |= {name: deltas.get(name, ()) for name in names}
            self._done = selection

    def read(self) -> dict[str, WeightSpec]:
        """Gives the model's weights from their files, with the selected LoRAs."""
        return _with_deltas(self.source.read(), self.selection.fusion)

    def _stale(self, fusion: Fusion) -> set[str]:
        names = {*fusion.deltas, *self._fused}
        return {
            name for name in names if _identity(fusion.deltas.get(name, ())) != _identity(self._fused.get(name, ()))
        }

    def _sources(self, model: Any) -> dict[str, WeightSpec]:
        _check_changeable(model, self.source.name)
        return self.source.read()


def _with_deltas(specs: Mapping[str, WeightSpec], fusion: Fusion) -> dict[str, WeightSpec]:
    return {name: replace(spec, deltas=fusion.deltas.get(name, ())) for name, spec in specs.items()}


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


def named_adapters(files: Files, expert: str | None) -> dict[str, Adapter]:
    """By the file's name without its ending, and a number if that is taken."""
    adapters: dict[str, Adapter] = {}
    for index, (lora, file) in enumerate(files):
        name = file.name.rpartition(".")[0] or file.name
        if lora.strength_for(expert):
            adapters[f"{name}_{index}" if name in adapters else name] = Adapter(lora, file)
    return adapters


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
