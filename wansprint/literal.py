"""Data as people paste it: JSON, a Python literal, or a mix of the two. Nothing is run."""

import ast
import re

from .errors import WanSprintError

MAX_SETTINGS = 10_000
WORDS = {"true": True, "false": False, "null": None}
# What web pages and word processors make of quotes and spaces.
TYPOGRAPHY = str.maketrans("\u201c\u201d\u201e\u2018\u2019\u00a0", '"""\'\' ', "\ufeff\u200b")
EXAMPLE = '{"max_autotune": true}'


def read_literal(text: str, what: str, example: str, most: int) -> object:
    """Lists, dicts with names as keys, and plain values. Errors start with `what`."""

    def data(tree: ast.expr, name: str) -> object:
        if isinstance(tree, (ast.List, ast.Tuple)):
            return [data(item, name) for item in tree.elts]
        if not isinstance(tree, ast.Dict):
            return _value(what, name, tree)
        names = [_name(what, key, example) for key in tree.keys]
        if len(set(names)) < len(names):
            raise WanSprintError(f"{what} gives '{max(names, key=names.count)}' twice in one pair of braces.")
        return {name: data(value, name) for name, value in zip(names, tree.values, strict=True)}

    if (tree := _parse(text, what, example, most)) is None:
        raise WanSprintError(f"{what} is empty. Write it like {example}.")
    return data(tree, "an entry")


def read_settings(text: str) -> list[tuple[str, object]]:
    """Each option with its value. Nested names are joined by dots, and a repeated one is listed twice."""
    if (tree := _parse(text, "options", EXAMPLE, MAX_SETTINGS)) is None:
        return []
    if not isinstance(tree, ast.Dict):
        raise WanSprintError(f"options must be names and values in braces, like {EXAMPLE}.")
    return _entries(tree, "")


def _parse(text: str, what: str, example: str, most: int) -> ast.expr | None:
    if len(text) > most:
        raise WanSprintError(f"{what} is longer than {most} characters.")
    text = re.sub(r"\A```\w*|```\Z", "", text.translate(TYPOGRAPHY).strip())
    text = re.sub(r"\A\w+\s*=\s*(?=[{\[])", "", re.sub(r"(?m)(^|\s)//.*$", "", text).strip())
    try:
        return ast.parse(text, mode="eval").body if text else None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise WanSprintError(
            f"{what} is neither JSON nor a Python literal: {error}. Write it like {example}."
        ) from None


def _entries(tree: ast.Dict, prefix: str) -> list[tuple[str, object]]:
    entries = []
    for key, value in zip(tree.keys, tree.values, strict=True):
        name = prefix + _name("options", key, EXAMPLE)
        if isinstance(value, ast.Dict):
            entries += _entries(value, f"{name}.")
        else:
            entries.append((name, _value("options", name, value)))
    return entries


def _name(what: str, key: ast.expr | None, example: str) -> str:
    if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
        raise WanSprintError(f"{what}: each name must be in quotes, like {example}.")
    return key.value.strip()


def _value(what: str, name: str, tree: ast.expr) -> object:
    if isinstance(tree, ast.Name) and tree.id.lower() in WORDS:
        return WORDS[tree.id.lower()]
    try:
        return ast.literal_eval(tree)
    except (ValueError, TypeError, RecursionError):
        raise WanSprintError(f"{what}: the value of '{name}' must be true, false, a number or quoted text.") from None
