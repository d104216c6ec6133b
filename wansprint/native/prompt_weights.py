"""Parses the emphasis in a prompt as ComfyUI reads it: `(red)` counts 1.1 times, and `(red:1.5)` 1.5 times."""

import re
from collections.abc import Iterator

from ..util.errors import WanSprintError

EMPHASIS = 1.1
DEEPEST = 100
BRACKET = re.compile(r"(?<!\\)[()]")
ESCAPED = re.compile(r"\\([()])")


def weighted_parts(text: str, weight: float = 1.0, depth: int = 0) -> Iterator[tuple[str, float]]:
    """Yields the pieces of the text, each with its weight. A bracket after a backslash is plain text."""
    if depth > DEEPEST:
        raise WanSprintError(f"The prompt has more than {DEEPEST} brackets inside each other.")
    for part in _split_at_outer_brackets(text):
        if not (part.startswith("(") and part.endswith(")") and not part.endswith("\\)")):
            yield ESCAPED.sub(r"\1", part), weight
            continue
        words, _, number = part[1:-1].rpartition(":")
        if words and _is_number(number):
            yield from weighted_parts(words, float(number), depth + 1)
        else:
            yield from weighted_parts(part[1:-1], weight * EMPHASIS, depth + 1)


def _split_at_outer_brackets(text: str) -> list[str]:
    cuts = [0]
    depth = 0
    for bracket in BRACKET.finditer(text):
        if bracket[0] == "(" and depth == 0:
            cuts.append(bracket.start())
        depth += 1 if bracket[0] == "(" else -1
        if bracket[0] == ")" and depth == 0:
            cuts.append(bracket.end())
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], None], strict=True) if text[start:end]]


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
