"""The xformers toggle: which layers of a model may use it, and switching those of a diffusers model."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from .backends import XFORMERS, AttentionSpec
from .probes import probe

# diffusers 0.43's own switch turns these processors into one that computes something else.
PLAIN_FORMS = {
    "XFormersJointAttnProcessor": "JointAttnProcessor2_0",
    "XFormersAttnAddedKVProcessor": "AttnAddedKVProcessor2_0",
}

HEAD_SIZES = ("head_dim", "dim_head", "d_head", "attention_head_dim", "attention_head_size")
HEAD_COUNTS = ("heads", "num_heads", "n_heads", "n_local_heads", "num_attention_heads")
# The layer that makes the queries, and how many such parts its output has.
PROJECTIONS = {"to_q": 1, "q": 1, "q_proj": 1, "query": 1, "wq": 1, "qkv": 3, "to_qkv": 3, "qkv_proj": 3, "in_proj": 3}


def why_no_xformers(spec: AttentionSpec, backward: bool) -> str | None:
    failure = probe(XFORMERS, spec).failure
    if failure is None and backward and (cause := probe(XFORMERS, spec, backward=True).failure):
        return f"the backward pass fails: {cause}"
    return failure


def describe(outcomes: Iterable[tuple[int, str | None]], backward: bool) -> str:
    """From each layer's head size, and why it cannot use xformers."""
    passed = "passed forward and backward" if backward else "passed forward; backward was not checked"
    lines = [
        f"Head size {size}, {count} layer{'s' * (count > 1)}: "
        + (f"unchanged, since {failure}." if failure else f"xformers {passed}.")
        for (size, failure), count in Counter(outcomes).items()
    ]
    return "\n".join(lines) or "No attention layer with a known head size was found."


def set_xformers(
    model: torch.nn.Module,
    enabled: bool = True,
    backward: bool = True,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> str:
    """Switches a diffusers module in place, and says what it did. The device and dtype default to the module's."""
    layers = attention_layers(model)
    if not enabled:
        return f"xformers is off. {sum(map(_switch_off, layers))} layers used it."
    # Quantized weights do not show the dtype that a model computes in.
    like = next((p for p in model.parameters() if p.is_floating_point() and p.itemsize > 1), torch.empty(0))
    outcomes = [
        (
            size,
            why_no_xformers(AttentionSpec(device or like.device, dtype or like.dtype, size), backward)
            or _switch_on(layer),
        )
        for layer, size in layers.items()
    ]
    return describe(outcomes, backward)


def _switch_on(layer: Any) -> str | None:
    """Why not, or None."""
    processor = getattr(layer, "processor", None)
    if processor is None:
        return f"{type(layer).__name__} has no diffusers processor"
    if hasattr(processor, "_attention_backend"):
        _set_backend(layer, "xformers")
        return None
    from diffusers.models import attention_processor as stock

    # diffusers' own switch replaces any processor, and with it whatever else that one computes.
    if type(processor) not in (stock.AttnProcessor, stock.AttnProcessor2_0, stock.XFormersAttnProcessor):
        return f"{type(processor).__name__} has no form for xformers"
    # The xformers processor leaves out the norms of Q and K.
    if layer.norm_q is not None or layer.norm_k is not None:
        return "diffusers' xformers processor would skip their norms"
    layer.set_processor(stock.XFormersAttnProcessor())
    return None


def _switch_off(layer: Any) -> bool:
    processor: Any = getattr(layer, "processor", None)
    if hasattr(processor, "_attention_backend"):
        from diffusers.models.attention_dispatch import _AttentionBackendRegistry

        if (processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]) == "xformers":
            _set_backend(layer, "native")
            return True
    elif "XFormers" in (name := type(processor).__name__):
        from diffusers.models import attention_processor as stock

        if name in PLAIN_FORMS:
            layer.set_processor(getattr(stock, PLAIN_FORMS[name])())
        else:
            layer.set_use_memory_efficient_attention_xformers(False)
        return True
    return False


def _set_backend(layer: Any, name: str) -> None:
    from diffusers.models.attention_dispatch import AttentionBackendName

    layer.processor = copy.copy(layer.processor)  # layers with other head sizes may share it
    layer.processor._attention_backend = AttentionBackendName(name)


def attention_layers(model: torch.nn.Module) -> dict[torch.nn.Module, int]:
    """Each layer that has a projection for queries and knows its heads, with their size."""
    return {module: size for module in model.modules() if (size := _head_size(module))}


def _head_size(module: torch.nn.Module) -> int | None:
    children = dict(module.named_children())
    name = next((name for name in PROJECTIONS if name in children), None)
    if name is None:
        return None
    heads = _number(module, HEAD_COUNTS)
    return _number(module, HEAD_SIZES) or (heads and _outputs(children[name]) // PROJECTIONS[name] // heads)


def _number(module: torch.nn.Module, names: tuple[str, ...]) -> int | None:
    return next((value for name in names if isinstance(value := getattr(module, name, None), int)), None)


def _outputs(projection: torch.nn.Module) -> int:
    """A LoRA or quantized wrapper holds the real layer somewhere inside, beside narrower ones."""

    def own(layer: torch.nn.Module) -> int:
        weight = getattr(layer, "weight", None)  # may be packed or absent, so it comes second
        return _number(layer, ("out_features", "out_channels")) or (len(weight) if torch.is_tensor(weight) else 0)

    return max(map(own, projection.modules()))
