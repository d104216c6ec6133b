"""A meta model's tensors: lazy until it is loaded, then converted, and converted again when their patches change."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....wansprint.util.errors import WanSprintError
from ....wansprint.weights.convert import convert, in_place_of, uploaded
from .lazy_weight import LazyWeight, converted, keep_in_place, unconverted
from .linear import Linear
from .runtime import MetaModel, Runtime


def attach(meta_model: MetaModel, net: torch.nn.Module, runtime: Runtime) -> None:
    """Gives a meta model what its patcher reads. `net` is the part of it whose names the source has."""
    meta_model.runtime, meta_model.device, meta_model.linears = runtime, None, []
    for name, module in net.named_modules():
        keep_in_place(module)
        if isinstance(module, Linear):
            module.attach(runtime, name)
            meta_model.linears.append(module)
    meta_model.small_tensors, meta_model.parked = list(_small_tensors(net)), {}
    meta_model.small_size = sum(table[key].nbytes for _, table, key in meta_model.small_tensors)
    linear_weights = [(layer.key, layer._parameters, "weight") for layer in meta_model.linears]
    meta_model.tensors, meta_model.lazy_weights = [*meta_model.small_tensors, *linear_weights], {}
    for name, table, key in meta_model.tensors:
        table[key] = meta_model.lazy_weights[name] = LazyWeight(table[key], name, runtime)


def _small_tensors(net: torch.nn.Module) -> Iterator[tuple[str, dict[str, Tensor], str]]:
    """All but the linear weights: the full name, the module's table that holds it, and its name there."""
    for path, module in net.named_modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and not (isinstance(module, Linear) and name == "weight"):
                    yield f"{path}.{name}".lstrip("."), table, name


def load_small_tensors(meta_model: MetaModel, again: Collection[str] = ()) -> None:
    unpark(meta_model)
    small = meta_model.small_tensors
    absent = [
        (name, table, key) for name, table, key in small if name in again or table[key] is unconverted(table[key])
    ]
    results = meta_model.runtime.convert((name, meta_model.lazy_weights[name].dtype) for name, _, _ in absent)
    for (_, table, key), result in zip(absent, results, strict=True):
        table[key] = converted(result.qdata, unconverted(table[key]))


def park(meta_model: MetaModel) -> None:
    """Puts the lazy weights back until the next use. A node's write into a loaded tensor would last only by luck."""
    for name, table, key in meta_model.small_tensors:
        if isinstance(lazy := unconverted(table[key]), LazyWeight) and lazy is not table[key]:
            meta_model.parked[name], table[key] = table[key], lazy


def unpark(meta_model: MetaModel) -> None:
    for name, table, key in meta_model.small_tensors:
        if (loaded := meta_model.parked.pop(name, None)) is not None and unconverted(loaded) is table[key]:
            table[key] = loaded


def convert_again(meta_model: MetaModel, names: Collection[str]) -> None:
    """Those that are loaded, one at a time, since the card may be full."""
    runtime = meta_model.runtime
    runtime.prefetcher.release()
    load_small_tensors(meta_model, names)
    for name in meta_model.lazy_weights.keys() & names:
        meta_model.lazy_weights[name].kept = None
    for layer in meta_model.linears:
        if layer.key in names and layer.resident is not None and layer.can_wait:
            layer.room, layer.resident = layer.resident, None
    layers = [layer for layer in meta_model.linears if layer.key in names and layer.resident is not None]
    with closing(uploaded([runtime.spec(*layer.wanted) for layer in layers], runtime.device, runtime.pinned)) as specs:
        for layer, spec in zip(layers, specs, strict=True):
            comfy.model_management.throw_exception_if_processing_interrupted()
            layer.resident = in_place_of(layer.resident, convert(spec))


def unload(meta_model: MetaModel) -> None:
    for layer in meta_model.linears:
        layer.drop()
    meta_model.parked.clear()
    for name, table, key in meta_model.tensors:
        table[key], meta_model.lazy_weights[name].kept = unconverted(table[key]), None


def tensor_patches(meta_model: MetaModel, object_patches: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that replace one of its tensors."""
    prefix, names = meta_model.runtime.source.prefix, meta_model.lazy_weights
    return {key: t for key, t in object_patches.items() if isinstance(t, Tensor) and key.removeprefix(prefix) in names}


def replaced_tensors(meta_model: MetaModel, object_patches: Mapping[str, Any]) -> dict[str, Tensor]:
    """By an object patch, or by assigning to our layer."""
    tensors = {name: unconverted(table[key]) for name, table, key in meta_model.tensors}
    for key, tensor in tensor_patches(meta_model, object_patches).items():
        tensors[key.removeprefix(meta_model.runtime.source.prefix)] = tensor
    replaced = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, LazyWeight)}
    for layer in meta_model.linears:
        if layer.key in replaced and replaced[layer.key].shape != (layer.out_features, layer.in_features):
            raise WanSprintError(f"Another node gives {layer.key} a new shape. Use it without WanSprint's nodes.")
    return replaced


def replaced_layers(meta_model: MetaModel, object_patches: Mapping[str, Any]) -> Iterator[str]:
    """Gives the tensors that an object patch's own module has in place of ours, under the same names."""
    for key, patch in object_patches.items():
        if isinstance(patch, torch.nn.Module):
            own = patch.named_parameters(key.removeprefix(meta_model.runtime.source.prefix))
            yield from (name for name, tensor in own if not isinstance(unconverted(tensor), LazyWeight))
