"""Names for the parts of a graph. A trace for the profiler or an executor keeps them on its nodes.

Users' stage plans hold these names, so they never change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.fx import traceback

PART = "wansprint_part"
_naming = False


def part(name: str) -> AbstractContextManager[None]:
    return _named(name) if _naming else nullcontext()


def for_compiler() -> bool:
    """torch says that it is compiling in any trace, but one with names is of the eager code."""
    return torch.compiler.is_compiling() and not _naming


@contextmanager
def naming() -> Iterator[None]:
    global _naming
    _naming = True
    try:
        with traceback.preserve_node_meta():
            yield
    finally:
        _naming = False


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
