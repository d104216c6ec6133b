"""Tells ComfyUI's own code from code that another pack has put in its place."""

import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import torch

OWN_PACKAGES = {"builtins", "comfy", "comfy_kitchen", "einops", "torch"}
PACK = __name__.rpartition(".nodes.host.")[0] + "."
# Only there does a replaced global change the arithmetic. Packs replace those of comfy.ops to move weights.
WAN_MODULES = "comfy.ldm.wan"
MODULE_NAMES = frozenset(dir(torch.nn.Module))


def is_own_module(name: str) -> bool:
    return name.partition(".")[0] in OWN_PACKAGES or name.startswith(PACK)


def is_foreign(function: Any) -> bool:
    """By where its code was read from, since a decorator copies a function's names."""
    function = function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return not is_own_module(type(function).__module__)
    module = function.__globals__
    if function.__code__.co_filename != module.get("__file__") or not is_own_module(module["__name__"]):
        return True
    return hasattr(function, "__wrapped__") and is_foreign(function.__wrapped__)


def comfyui_functions() -> list[FunctionType]:
    """Gives the functions of all its modules. The list differs once a pack has replaced one."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("comfy.")]
    return [value for module in modules for value in list(vars(module).values()) if type(value) is FunctionType]


def functions_behind(kind: type, method: str) -> Iterator[tuple[str, Any]]:
    """The method as it is now, and the methods and Wan's functions that it calls, each with its name."""
    found, seen = [(f"{kind.__name__}.{method}", getattr(kind, method))], {method}
    for label, function in found:
        yield label, function
        module = function.__globals__ if isinstance(function, FunctionType) else {}
        if module.get("__name__", "").startswith("comfy."):
            for name in sorted(names_in(function.__code__) - seen):
                seen.add(name)
                if _is_function(value := getattr(kind, name, None)):
                    found.append((f"{kind.__name__}.{name}", value))
                elif module["__name__"].startswith(WAN_MODULES) and _is_function(value := module.get(name)):
                    found.append((name, value))


@functools.lru_cache(maxsize=4096)
def codes_in(code: CodeType) -> tuple[CodeType, ...]:
    """It, and the functions that are defined inside it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (code, *(found for each in inner for found in codes_in(each)))


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in codes_in(code) for name in each.co_names) - MODULE_NAMES


@functools.lru_cache(maxsize=4096)
def texts_in(code: CodeType) -> frozenset[str]:
    return frozenset(constant for each in codes_in(code) for constant in each.co_consts if isinstance(constant, str))


def functions_within(patch: Any) -> list[FunctionType]:
    """What a callable is made of: its function, and those that it wraps or has captured."""
    found = [patch]
    for item in found:
        if isinstance(item, FunctionType):
            held = [vars(item).get("__wrapped__"), *captured(item).values()]
        elif isinstance(item, functools.partial):
            held = [item.func, *item.args]
        else:
            held = [getattr(item, "__func__", None), *vars(type(item)).values()] if item is patch else []
        found += [each for each in held if _is_function(each) and all(each is not other for other in found)]
    return [item for item in found if isinstance(item, FunctionType)]


def captured(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            values[name] = cell.cell_contents
    return values


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)
