"""Finds the attention layers of any model, and their head sizes."""

import torch

HEAD_SIZES = ("head_dim", "dim_head", "d_head", "attention_head_dim", "attention_head_size")
HEAD_COUNTS = ("heads", "num_heads", "n_heads", "n_local_heads", "num_attention_heads")
# The layer that makes the queries, and how many such parts its output has.
PROJECTIONS = {"to_q": 1, "q": 1, "q_proj": 1, "query": 1, "wq": 1, "qkv": 3, "to_qkv": 3, "qkv_proj": 3, "in_proj": 3}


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
