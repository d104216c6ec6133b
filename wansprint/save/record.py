"""A saved model's metadata, and what users are told of it. docs/architecture.md has the format."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ..recipe import Recipe

FORMAT = 1


def metadata_of(recipe: Recipe, settings: Mapping[str, Any], patched_by_others: int = 0) -> dict[str, str]:
    """`settings` are what ComfyUI's loader cannot tell from the shapes, such as that a model is causal."""
    record = {
        "format": FORMAT,
        "loras": [{"name": name, "strength": strength} for name, strength in sorted(recipe.loras)],
        "weights_patched_by_other_nodes": patched_by_others,
        "quantize": recipe.quantization and {"format": "fp8", "keep_blocks": sorted(recipe.quantization.keep_blocks)},
        "compile": recipe.compilation and {**asdict(recipe.compilation), "options": dict(recipe.compilation.options)},
        "attention": recipe.attention and asdict(recipe.attention),
    }
    return {"wansprint": json.dumps(record), "config": json.dumps({"transformer": dict(settings)})}


def describe_errors(errors: Mapping[str, float]) -> str:
    """`errors` are those of the FP8 layers, of which there is at least one."""
    worst = max(errors, key=errors.__getitem__)
    return (
        f"{len(errors)} layers are FP8, with one scale each. Relative error against the fp32 sum: "
        f"{sum(errors.values()) / len(errors):.4f} on average, at most {errors[worst]:.4f} ({worst})."
    )
