"""Numbers as text for people."""

from collections.abc import Sequence


def figure(value: float | None) -> str:
    """Three digits, and never an exponent."""
    if not value:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def size_text(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**27 else f"{size / 2**20:.1f} MiB"


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a single number"
