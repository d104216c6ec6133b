"""Finds the node that a patch comes from. A patch does not say, so its code is looked for in the prompt's nodes."""

import functools
from collections.abc import Iterator
from pathlib import PurePath
from types import CodeType, FunctionType

from ....wansprint.util.libraries import features
from ..prompt import class_of, current_node, is_ours, running_prompt, title_of, with_ancestors
from .stock_code import captured, codes_in, functions_within, is_own_module, names_in, texts_in

MOST_NAMED = 3
# A node reaches these classes of ComfyUI's through a function.
MADE_BY = {"BypassForwardHook": "load_bypass_lora_for_models"}


def author_of(culprit: object) -> str | None:
    """Such as `Wan NAG #12`, else `the pack ComfyUI-KJNodes`. `culprit` is a callable, a module or an option's name."""
    functions = [] if isinstance(culprit, str) else functions_within(culprit)
    with features.using("Naming another node"):
        prompt = running_prompt()
        nodes = with_ancestors(prompt, [current_node()]) if current_node() in prompt else []
        classes = {node: class_of(prompt[node].get("class_type")) for node in nodes if not is_ours(prompt[node])}
        for mark in [culprit] if isinstance(culprit, str) else _marks(functions):
            if found := [node for node, kind in classes.items() if kind and mark in _marks_of_node(kind)]:
                return " or ".join(f"{title_of(prompt[node])} #{node}" for node in found[:MOST_NAMED])
    for function in functions:
        folders = PurePath(function.__code__.co_filename).parts
        if "custom_nodes" in folders[:-1]:
            return f"the pack {folders[folders.index('custom_nodes') + 1]}"
    return None


def said_author(culprit: object) -> str:
    """Gives a sentence to append, or nothing if the author is not known."""
    return f" It comes from {author}." if culprit is not None and (author := author_of(culprit)) else ""


def _marks(functions: list[FunctionType]) -> Iterator[CodeType | str]:
    """Another pack's code is in its node. Of ComfyUI's, it has only a name: a class's, or a patcher's method's."""
    own = [each for each in functions if is_own_module(each.__globals__.get("__name__", ""))]
    yield from (each.__code__ for each in functions if each not in own)
    for first, second, *_ in (
        f"{each.__qualname__}.".split(".") for each in own if each.__module__.startswith("comfy.")
    ):
        if second not in ("", "<locals>"):
            yield second if first == "ModelPatcher" else MADE_BY.get(first, first)


@functools.lru_cache(maxsize=256)
def _marks_of_node(kind: type) -> frozenset[CodeType | str]:
    """The code, names and texts of its class, and of all that this refers to in its own file."""
    marks: set[CodeType | str] = set()
    found: list[object] = [kind]
    seen = {id(kind)}
    for item in found:
        item, held = getattr(item, "__func__", item), []
        if isinstance(item, FunctionType):
            code = item.__code__
            marks.update(codes_in(code), names_in(code), texts_in(code))
            held = [item.__globals__.get(name) for name in names_in(code)] * (item.__module__ == kind.__module__)
            held += captured(item).values()
        elif isinstance(item, dict):
            held = list(item.values())
        elif isinstance(item, type) and item.__module__ == kind.__module__:
            held = [*vars(item).values(), *item.__bases__]
        found += [each for each in held if id(each) not in seen]
        seen.update(map(id, held))
    return frozenset(marks)
