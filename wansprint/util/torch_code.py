"""Finds torch's functions that other code has replaced. Compiled code and our kernels would not call them."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]


class Replacement(NamedTuple):
    owner: object
    name: str
    function: Any


class Namespace:
    """It is searched again only when one of its values has changed."""

    def __init__(self, owner: object) -> None:
        self._owner = owner
        self._values: list[object] = []
        self._found: list[Replacement] = []

    def replacements(self) -> list[Replacement]:
        values = list(vars(self._owner).values())
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            items = list(vars(self._owner).items())
            self._values = values
            self._found = [Replacement(self._owner, name, value) for name, value in items if _is_foreign(value)]
        return self._found


NAMESPACES = [Namespace(owner) for owner in (torch, torch.nn.functional, torch.Tensor, torch._C._nn)]


def replaced_in_torch() -> tuple[Replacement, ...]:
    """Most have nothing to do with a model, such as a replaced `torch.load`."""
    return tuple(each for namespace in NAMESPACES for each in namespace.replacements())


@contextmanager
def noting_replaced() -> Iterator[list[Replacement]]:
    """Gives a list of those that are called meanwhile."""
    called: list[Replacement] = []

    def noting(replacement: Replacement) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            called.append(replacement)
            return replacement.function(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for each in replaced_in_torch():
            stack.enter_context(patch.object(each.owner, each.name, noting(each)))
        yield called


def _is_foreign(value: object) -> bool:
    """A function is told by where its code was read from, since a decorator copies its names."""
    if not isinstance(value, FunctionType):
        package = type(value).__module__.partition(".")[0]
        return callable(value) and not isinstance(value, type) and package not in ("builtins", "torch", "typing")
    inner = vars(value).get("__wrapped__")
    return not value.__code__.co_filename.startswith(TORCH_FOLDER) or _is_foreign(inner)
