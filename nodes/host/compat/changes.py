"""Finds all that could make a block compute something else than the graphs do: in its modules, and in a call's options.

Whatever is found goes to ComfyUI's code. What cannot be found from outside is left to the self-check.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from torch.nn.modules import module as torch_module

from .stock_code import functions_behind, is_foreign, is_own_module, texts_in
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
        self.kind, self.children, self.is_layer = type(module), len(module._modules), "weight" in module._parameters
        self.names = {*vars(module), *state}
        names = (name for name in vars(module) if name not in ("training", *state) and not name.startswith("_"))
        self.settings = {name: vars(module)[name] for name in names if isinstance(vars(module)[name], SETTINGS)}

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
    """The self-check cannot find these, since the graphs' code calls them too, unless it is compiled."""
    for name in ("gelu", "layer_norm", "linear", "rms_norm"):
        if is_foreign(function := getattr(torch.nn.functional, name)):
            yield Change(BlockPart.BLOCK, f"a replacement of torch's {name}", function)
    for hook in (*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()):
        yield Change(BlockPart.BLOCK, "a hook on all modules", hook)


def made_in_place(source: ModelPatcher, built: Mapping[str, Snapshot]) -> Iterator[Change]:
    """On the loader's own modules, which ours do not call. An object patch there is some branch's, and is left out."""
    patched, names = source.object_patches_backup, defaultdict(set)
    for owner, _, name in (key.rpartition(".") for key in patched):
        names[owner].add(name)
    for path, module in source.model.named_modules():
        is_own, like = is_own_module(type(module).__module__), built.get(path)
        now = {name: value for name, value in vars(module).items() if name not in names.get(path, ())}
        # Later ComfyUIs keep a file's choice of kernel in `comfy_attention`.
        if path in patched or path.endswith("comfy_attention") or (path and like is None):
            continue
        methods = (value for name, value in now.items() if callable(value) and hasattr(type(module), name))
        patches = [*hooks_of(module), *methods]
        # A loader may bring layers of its own. So do we, and ours miss a patch on the class of stock's.
        patches += [type(module).forward] if is_own and like and "in_features" in like.settings else []
        culprits = [patch for patch in patches if callable(patch) and is_foreign(patch)]
        if like and not like.is_layer:
            culprits += [] if is_own else [module]
            culprits += [now[name] for name, value in like.settings.items() if not _same(now.get(name, value), value)]
        if culprits:
            yield Change(BlockPart.BLOCK, path or "the model", culprits[0])


def _same(value: object, known: object) -> bool:
    return value is known or (type(value) is type(known) and value == known)
