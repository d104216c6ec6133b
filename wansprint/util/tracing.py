"""Whether code is being traced, and names for the parts of a graph, which the profiler and the executors keep.

Users' stage plans hold these names, so they never change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from torch.fx import traceback

PART = "wansprint_part"
_NAMING = ContextVar("naming", default=False)


def part(name: str) -> AbstractContextManager[None]:
    return _named(name) if _NAMING.get() else nullcontext()


def for_compiler() -> bool:
    """torch says that it is compiling in any trace, but one with names is of the eager code."""
    return torch.compiler.is_compiling() and not _NAMING.get()


@contextmanager
def naming() -> Iterator[None]:
    token = _NAMING.set(True)
    try:
        with traceback.preserve_node_meta():
            yield
    finally:
        _NAMING.reset(token)


@contextmanager
def _named(name: str) -> Iterator[None]:
    """`traceback.annotate` does this from torch 2.9 on."""
    meta = traceback.get_current_meta()
    earlier = meta.get("custom", {})
    meta["custom"] = {**earlier, PART: name}
    try:
        yield
    finally:
        meta["custom"] = earlier
