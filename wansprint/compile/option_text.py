"""Inductor's settings as people paste them."""

import ast

from ..errors import WanSprintError
from ..literal import name_of, parse, value_of

MAX_TEXT = 10_000
EXAMPLE = '{"max_autotune": true}'


def read_settings(text: str) -> list[tuple[str, object]]:
    """Each option with its value. Nested names are joined by dots, and a repeated one is listed twice."""
    if (tree := parse(text, "options", EXAMPLE, MAX_TEXT)) is None:
        return []
    if not isinstance(tree, ast.Dict):
        raise WanSprintError(f"options must be names and values in braces, like {EXAMPLE}.")
    return _entries(tree, "")


def _entries(tree: ast.Dict, prefix: str) -> list[tuple[str, object]]:
    entries = []
    for key, value in zip(tree.keys, tree.values, strict=True):
        name = prefix + name_of("options", key, EXAMPLE)
        if isinstance(value, ast.Dict):
            entries += _entries(value, f"{name}.")
        else:
            entries.append((name, value_of("options", name, value)))
    return entries
