"""What users read: the error that they see, and numbers as text."""

from collections.abc import Sequence

PASSING = (
    *("out of memory", "alloc failed", "allocation failed", "allocate memory"),
    *("busy or unavailable", "temporarily unavailable", "no space left", "too many open files", "killed signal"),
)


class WanSprintError(Exception):
    """Its message says what was wrong, in which file or input, and what to do."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough for a node."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def may_pass(cause: str) -> bool:
    """Whether a failure with this message is of the moment, so that another try may work."""
    return any(words in cause.lower().replace("_", " ") for words in PASSING)


def figure(value: float | None) -> str:
    """Three digits, and never an exponent."""
    if not value:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def size_text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**27 else f"{size / 2**20:.1f} MiB"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"
