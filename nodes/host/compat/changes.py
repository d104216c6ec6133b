"""Finds all that could make a block compute something else than the graphs do: in its modules, and in a call's options.

Whatever is found goes to ComfyUI's code. What cannot be found from outside is left to the self-check.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .stock_code import functions_behind, is_foreign, texts_in
from .xformers import OVERRIDE

Options = dict[str, Any]


class BlockPart(Enum):
    """The least of a block that has to be ComfyUI's."""

    ATTENTION = "between self-attention's projections"
    SELF_ATTENTION = "self_attn"
    CROSS_ATTENTION = "cross_attn"
    BLOCK = "the whole block"

    @staticmethod
    def of(path: str) -> "BlockPart":
        layer = path.partition(".")[0]
        return BlockPart(layer) if layer in ("self_attn", "cross_attn") else BlockPart.BLOCK


class Change(NamedTuple):
    part: BlockPart
    what: str
    """Fits into "where ... needs it"."""
    culprit: object = None
    """The function, module or option's name by which its node may be found."""


INNER_PATCHES = {"attn1_patch": BlockPart.ATTENTION, "attn2_patch": BlockPart.CROSS_ATTENTION}
# The model's own loop calls these, around the blocks.
OUTER_PATCHES = {"patches": {"double_block"}, "patches_replace": {"dit"}}
SETTINGS = (bool, int, float, str, tuple, type(None))


class Snapshot:
    """A module as it was built. `state` names the attributes that are ours, and change."""

    def __init__(self, module: torch.nn.Module, state: Iterable[str] = ()) -> None:
        self.kind, self.children = type(module), len(module._modules)
        self.names = {*vars(module), *state}
        names = (name for name in vars(module) if name not in ("training", *state) and not name.startswith("_"))
        self.settings = {name: vars(module)[name] for name in names if isinstance(vars(module)[name], SETTINGS)}

    def differing(self, attributes: Mapping[str, object]) -> Iterator[str]:
        """Gives the names of the settings that have other values among those attributes."""
        return (name for name, value in self.settings.items() if not _same(attributes.get(name, value), value))

    def altered(self, module: torch.nn.Module) -> Iterator[object]:
        """The attributes that differ, or that hide one of the class's. Patches also keep values of their own there."""
        now = vars(module)
        yield from (now.get(name) for name, value in self.settings.items() if not _same(now.get(name), value))
        for name in now.keys() - self.names:
            if hasattr(self.kind, name):
                own = getattr(self.kind, name)
                if not _same(now[name], MethodType(own, module) if isinstance(own, FunctionType) else own):
                    yield now[name]

    def patches(self, module: torch.nn.Module) -> Iterator[object]:
        if type(module) is not self.kind or len(module._modules) != self.children:
            yield module
        yield from (patch for patch in self.altered(module) if not is_needless(patch))
        yield from hooks_of(module)
        yield from (*getattr(module, "weight_function", ()), *getattr(module, "bias_function", ()))


def hooks_of(module: torch.nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_needless(patch: object) -> bool:
    """KJNodes' Wan Chunk FeedForward only saves memory, as the graphs' own chunks do. The self-check still runs it."""
    return isinstance(patch, MethodType) and getattr(patch, "__qualname__", "").startswith("WanffnChunkPatch.")


class ClassCode(NamedTuple):
    """Of some methods, and of what they call."""

    replaced: list[tuple[str, object]]
    texts: set[str]
    """Among them are the names of all the options that it reads."""

    @staticmethod
    def of(allowed: object, kind: type, methods: Iterable[str]) -> "ClassCode":
        """`allowed` is a kernel that is known to be only that."""
        found = ClassCode([], set())
        for label, function in (each for method in methods for each in functions_behind(kind, method)):
            if function is not allowed and is_foreign(function):
                found.replaced.append((f"a replacement of {label}", function))
            elif isinstance(function, FunctionType):
                found.texts.update(texts_in(function.__code__))
        return found


CodeReader = Callable[[type, tuple[str, ...]], ClassCode]


def code_reader(allowed: object) -> CodeReader:
    """It reads each class once, so it serves only one moment."""
    return cache(partial(ClassCode.of, allowed))


def in_options(options: Options, read: set[str]) -> Iterator[Change]:
    """But for the attention override. An option that the block's code does not name cannot change it."""
    for group, outer in OUTER_PATCHES.items():
        for kind, patches in options.get(group, {}).items():
            if patches and kind not in outer:
                culprit = next(iter(patches.values() if isinstance(patches, Mapping) else patches))
                if group == "patches" and kind in INNER_PATCHES:
                    yield Change(INNER_PATCHES[kind], kind, culprit)
                else:
                    yield Change(BlockPart.BLOCK, f"the unknown patch {kind}", culprit)
    for name in sorted(read & options.keys() - {*OUTER_PATCHES, OVERRIDE}):
        yield Change(BlockPart.BLOCK, f"the unknown option {name}", name)


def in_torch() -> Iterator[Change]:
    """Gives what sees every module or operation. Compiled code would pass it by."""
    for hook in (*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()):
        yield Change(BlockPart.BLOCK, "a hook on all modules", hook)
    for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
        if is_foreign(mode):
            yield Change(BlockPart.BLOCK, f"the torch mode {type(mode).__name__}", mode)


def _same(value: object, known: object) -> bool:
    return value is known or (type(value) is type(known) and value == known)
