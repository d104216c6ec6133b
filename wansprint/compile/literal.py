"""Settings as people paste them: JSON, a Python literal, or a mix of the two."""

import ast
import re

from ..errors import WanSprintError

MAX_TEXT = 10_000
WORDS = {"true": True, "false": False, "null": None}
# What web pages and word processors make of quotes and spaces.
TYPOGRAPHY = str.maketrans("\u201c\u201d\u201e\u2018\u2019\u00a0", '"""\'\' ', "\ufeff\u200b")
EXAMPLE = '{"max_autotune": true}'


def read_settings(text: str) -> list[tuple[str, object]]:
    """Each name and value. Nested names are joined by dots, and a repeated name is listed twice. Nothing is run."""
    if len(text) > MAX_TEXT:
        raise WanSprintError(f"options is longer than {MAX_TEXT} characters.")
    text = re.sub(r"\A```\w*|```\Z", "", text.translate(TYPOGRAPHY).strip())
    text = re.sub(r"\A\w+\s*=\s*(?=\{)", "", re.sub(r"(?m)(^|\s)//.*$", "", text).strip())
    if not text:
        return []
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise WanSprintError(
            f"options is neither JSON nor a Python literal: {error}. Write it like {EXAMPLE}."
        ) from None
    if not isinstance(tree, ast.Dict):
        raise WanSprintError(f"options must be names and values in braces, like {EXAMPLE}.")
    return _entries(tree, "")


def _entries(tree: ast.Dict, prefix: str) -> list[tuple[str, object]]:
    entries = []
    for key, value in zip(tree.keys, tree.values, strict=True):
        if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
            raise WanSprintError(f"options: each name must be in quotes, like {EXAMPLE}.")
        name = prefix + key.value.strip()
        entries += _entries(value, f"{name}.") if isinstance(value, ast.Dict) else [(name, _value(name, value))]
    return entries


def _value(name: str, tree: ast.expr) -> object:
    if isinstance(tree, ast.Name) and tree.id.lower() in WORDS:
        return WORDS[tree.id.lower()]
    try:
        return ast.literal_eval(tree)
    except (ValueError, TypeError, RecursionError):
        raise WanSprintError(f"options: the value of '{name}' must be true, false, a number or quoted text.") from None
