"""Defines the error that users see, and formats errors and numbers for them."""

import math
import re
from collections.abc import Sequence

TRANSIENT_FAILURE = re.compile(
    "out of memory|alloc failed|allocation failed|allocate memory|out of heap space"
    "|busy or unavailable|temporarily unavailable|no space left|too many open files|killed signal"
)


class WanSprintError(Exception):
    """Tells the user what was wrong, in which file or input, and what to do."""

    def __str__(self) -> str:
        return encodable(super().__str__())


def encodable(text: str) -> str:
    """Escapes invalid Unicode, which a file name or a prompt may hold and which no log accepts."""
    return text.encode(errors="backslashreplace").decode()


def first_line(error: BaseException) -> str:
    """Shortens a library's error to one line that fits on a node."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def cause_of(error: BaseException) -> str:
    """Words any error for the user of a command."""
    if isinstance(error, WanSprintError):
        return str(error)
    if "OutOfMemory" in type(error).__name__:
        return "Memory ran out. Close other programs, or choose a smaller size."
    return encodable(f"{type(error).__name__}: {first_line(error)}")


def check_finite(name: str, value: object) -> None:
    """Refuses NaN and infinity. NaN passes any range check that is written as a refusal, including ComfyUI's."""
    if isinstance(value, float) and not math.isfinite(value):
        raise WanSprintError(f"{name} must be a finite number, not {value}.")


def is_transient(cause: str) -> bool:
    """Tells whether an error message describes a transient failure, so that a retry may work."""
    return bool(TRANSIENT_FAILURE.search(cause.lower().replace("_", " ")))


def figure(value: float | None) -> str:
    """Formats a number with about three digits and no exponent. Zero and None become a dash."""
    if not value:
        return "-"
    decimals = 3 - sum(value >= power for power in (1, 10, 100))
    return f"{value:.{decimals}f}"


def size_text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**27 else f"{size / 2**20:.1f} MiB"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"
