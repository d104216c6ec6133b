"""The error that users see."""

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
