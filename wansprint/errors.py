"""The error that users see."""

from collections.abc import Sequence


class WanSprintError(Exception):
    """Its message says what was wrong, in which file or input, and what to do."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough for a node."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"
