"""A meta model is a private copy of one of ComfyUI's modules, with lazy weights in place of its tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from ....wansprint.quant.format import Plain
from ....wansprint.util.errors import WanSprintError
from ....wansprint.weights.plan import AnyQuantization, WeightPlan
from ....wansprint.weights.source import TensorInfo
from ....wansprint.weights.store import WeightStore
from ..prompt import current_prompt
from .branch import Branch
from .layers import Linear, TokenEmbedding
from .lazy_weight import LazyWeight, converted, keep_in_place, unconverted
from .source import ComfyPatches, SourceWeights


class Slot(NamedTuple):
    """The place of a parameter or buffer in its module."""

    table: dict[str, Tensor]
    key: str

    @property
    def unconverted(self) -> Tensor:
        return unconverted(self.table[self.key])


class MetaModel:
    """What our patcher knows of such a module, which holds this object as its attribute `wansprint`."""

    def __init__(
        self,
        net: torch.nn.Module,
        source: SourceWeights,
        dtype: torch.dtype,
        make_branch: Callable[[WeightStore], Branch] = Branch,
    ) -> None:
        """`net` is the part of the module whose names the source has. Its tensors are still on the meta device."""
        self.source = source
        self.made_in = current_prompt()
        self.linears = {name: module for name, module in net.named_modules() if isinstance(module, Linear)}
        self._tables = {name: module for name, module in net.named_modules() if isinstance(module, TokenEmbedding)}
        self.slots = dict(_slots(net))
        source.tensors = {name: self._info(name, slot.unconverted) for name, slot in self.slots.items()}
        self._plans: dict[tuple[AnyQuantization, torch.dtype], WeightPlan] = {}
        self.branch = make_branch(self.new_store(self.plan(None, dtype), source.patcher.load_device))
        self.lazy_weights = {name: LazyWeight(slot.unconverted, name, self.branch) for name, slot in self.slots.items()}
        for name, (table, key) in self.slots.items():
            table[key] = self.lazy_weights[name]
        for name, layer in (self.linears | self._tables).items():
            layer.attach(self.branch, name)
        for module in net.modules():
            keep_in_place(module)

    def plan(self, quantization: AnyQuantization, dtype: torch.dtype) -> WeightPlan:
        """Keeps each plan, since ComfyUI asks for a model's size many times."""
        if (quantization, dtype) not in self._plans:
            self._plans[quantization, dtype] = WeightPlan(self.source.tensors, quantization, dtype)
        return self._plans[quantization, dtype]

    def new_store(
        self, plan: WeightPlan, device: torch.device, patches: ComfyPatches | None = None, pinned: bool = False
    ) -> WeightStore:
        check_cancel = comfy.model_management.throw_exception_if_processing_interrupted
        return WeightStore(self.source, plan, device, patches or ComfyPatches(), pinned, check_cancel)

    def show_loaded(self) -> None:
        """Puts the store's small tensors into their modules, where ComfyUI's code reads them."""
        store = self.branch.store
        for name in store.plan.small:
            slot = self.slots[name]
            weight = store.ready(name)
            is_ours = isinstance(slot.unconverted, LazyWeight) or slot.unconverted is store.patches.replaced.get(name)
            if weight and is_ours:
                slot.table[slot.key] = converted(weight.values, slot.unconverted)

    def hide_loaded(self) -> None:
        """Puts the lazy weights back. A node's write into a loaded tensor would last only by luck."""
        for slot in self.slots.values():
            slot.table[slot.key] = slot.unconverted

    def forget_reads(self, names: Collection[str]) -> None:
        for name in names:
            self.lazy_weights[name].kept = None

    def use(self, store: WeightStore) -> None:
        """Drops the loaded weights, and goes on with this empty store."""
        self.branch.use(store)
        self.hide_loaded()
        self.forget_reads(self.lazy_weights)

    def tensor_patches(self, object_patches: Mapping[str, Any]) -> dict[str, Tensor]:
        """Picks the object patches that replace one of its tensors."""
        tensors = ((key, patch) for key, patch in object_patches.items() if isinstance(patch, Tensor))
        return {key: tensor for key, tensor in tensors if key.removeprefix(self.source.prefix) in self.slots}

    def replaced_tensors(self, object_patches: Mapping[str, Any]) -> dict[str, Tensor]:
        """Finds the tensors that other nodes have replaced, by an object patch or by assigning to our layer."""
        tensors = {name: slot.unconverted for name, slot in self.slots.items()}
        tensors |= {key.removeprefix(self.source.prefix): t for key, t in self.tensor_patches(object_patches).items()}
        replaced = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, LazyWeight)}
        for name, tensor in replaced.items():
            info = self.source.tensors[name]
            if info.is_linear and tensor.shape != info.shape:
                raise WanSprintError(f"Another node gives {name} a new shape. Use it without WanSprint's nodes.")
        return replaced

    def replaced_layers(self, object_patches: Mapping[str, Any]) -> Iterator[str]:
        """Names the tensors that an object patch's own module has in place of ours."""
        for key, patch in object_patches.items():
            if isinstance(patch, torch.nn.Module):
                own = patch.named_parameters(key.removeprefix(self.source.prefix))
                yield from (name for name, tensor in own if not isinstance(unconverted(tensor), LazyWeight))

    def _info(self, name: str, like: Tensor) -> TensorInfo:
        layer = name.removesuffix(".weight")
        if layer in self.linears:
            return self.source.linear_info(layer, tuple(like.shape))
        return TensorInfo(tuple(like.shape), Plain(like.dtype), is_table=layer in self._tables)


def _slots(net: torch.nn.Module) -> Iterator[tuple[str, Slot]]:
    for path, module in net.named_modules():
        tables: list[Any] = [module._parameters, module._buffers]
        for table in tables:
            yield from ((f"{path}.{key}".lstrip("."), Slot(table, key)) for key in table if table[key] is not None)
