"""Parses the token counts and SM counts to profile, from text as people type it."""

import math
import re
from dataclasses import dataclass

from ...util.errors import WanSprintError

DEFAULT_TOKENS = "832x480x1, 832x480x21, 832x480x81"
DEFAULT_SMS = "25%, 50%, 100%"
MIN_TOKENS, MAX_TOKENS = 2, 500_000
MAX_ITEMS = 16
MAX_TEXT = 1000
MAX_RUNS = 10_000
MAX_SECONDS = 600
FRAMES_PER_LATENT = 4
# Text such as 1,560 may be one number or two. Three groups of digits would be over the limit, so they are a list.
THOUSANDS = [
    re.compile(rf"(?<![\w.])(?<!\d{mark})([1-9]\d{{0,2}}){mark}(\d{{3}})(?![\w.]|{mark}\d)")
    for mark in ("[,\uff0c]", "[ \u00a0\u202f\u2009]", "'")
]
# Text such as 12,5% may be a count and a share, or one share with a decimal comma.
DECIMAL_SHARE = re.compile(r"(?<![\w.])(\d{1,2})[,\uff0c](\d?[1-9])%")


@dataclass(frozen=True)
class Grid:
    token_counts: tuple[int, ...]
    sm_counts: tuple[int, ...] = ()
    """The SM counts to ask the driver for. With none, the whole device is profiled."""
    warmup: int = 30
    runs: int = 30
    seconds: float = 0.1
    """The time budget of one operation at one token count and SM count. It cuts the warm-up and the runs short."""
    video_sizes: tuple[str | None, ...] = ()
    """The size that each of the token counts was given as, if it was."""

    def __post_init__(self) -> None:
        limits = {"warmup": (0, MAX_RUNS), "runs": (1, MAX_RUNS), "seconds": (0.001, MAX_SECONDS)}
        for name, (least, most) in limits.items():
            if not least <= getattr(self, name) <= most:
                raise WanSprintError(f"{name} must be from {least} to {most}, not {getattr(self, name)}.")


def parse_tokens(text: str, pixels_per_token: int = 16) -> dict[int, str | None]:
    """Parses token counts and video sizes, such as `64, 832x480x81`. A size without a length is one frame.

    Returns the counts in order, each with the size that gave it.
    """
    plain = re.sub(r"\s*[x×*]\s*", "x", text[: MAX_TEXT + 1].lower()).strip()
    for found in (found for pattern in THOUSANDS for found in pattern.finditer(plain)):
        whole = int(found[1] + found[2])
        if whole <= MAX_TOKENS and not plain.startswith(("[", "(")):
            raise WanSprintError(
                f"token_counts: '{found[0]}' may be {whole} tokens, or {found[1]} and {int(found[2])}. "
                f"Write {whole}, or {found[1]}, {int(found[2])} with a comma and a space."
            )
    counts: dict[int, str | None] = {}
    for item in _items(plain, "token_counts", len(text)):
        if not re.fullmatch(r"[1-9]\d{0,9}(x[1-9]\d{0,9}){0,2}", item):
            advice = "Write them like 1560, 832x480x81, with no separator for thousands."
            raise WanSprintError(f"token_counts: '{item}' is neither a count nor a size. {advice}")
        count, *rest = map(int, item.split("x"))
        if rest:
            frames = rest[1] if len(rest) == 2 else 1
            # The VAE rounds down, and the model pads an odd latent size.
            columns, rows = (math.ceil(pixels // (pixels_per_token // 2) / 2) for pixels in (count, rest[0]))
            count = columns * rows * ((frames - 1) // FRAMES_PER_LATENT + 1)
        if not MIN_TOKENS <= count <= MAX_TOKENS:
            raise WanSprintError(f"token_counts: '{item}' is {count} tokens, not {MIN_TOKENS} to {MAX_TOKENS}.")
        counts[count] = item.replace("x", "×") if rest else counts.get(count)
    if not counts:
        raise WanSprintError("token_counts is empty. Write it like 1560, 832x480x81.")
    return dict(sorted(counts.items()))


def parse_sms(text: str, total: int | None) -> tuple[int, ...]:
    """Parses SM counts and shares of `total`, such as `16, 50%, all`. Without a `total`, it only checks the text."""
    plain = re.sub(r"\s+%", "%", text[: MAX_TEXT + 1].lower())
    found = DECIMAL_SHARE.search(plain)
    if found:
        raise WanSprintError(
            f"sm_counts: '{found[0]}' may be {found[1]}.{found[2]}%, or {found[1]} SMs and {found[2]}%. "
            "Write a point, or a comma and a space."
        )
    counts = set()
    for item in _items(plain, "sm_counts", len(text)):
        found = re.fullmatch(r"([1-9]\d{0,5})|(\d{1,3}(?:\.\d+)?)%", "100%" if item == "all" else item)
        if found is None or not 0 < float(found[2] or 1) <= 100:
            raise WanSprintError(f"sm_counts: '{item}' is neither a count nor a share. Write them like 16, 50%, 100%.")
        if total is not None:
            count = int(found[1]) if found[1] else max(1, round(float(found[2]) * total / 100))
            if count > total:
                raise WanSprintError(f"sm_counts: '{item}' is more than this card's {total} SMs.")
            counts.add(count)
    return tuple(sorted(counts))


def _items(text: str, name: str, length: int) -> list[str]:
    items = re.findall(r"[^\s,;\[\]()\"'\uff0c]+", text)
    if length > MAX_TEXT or len(items) > MAX_ITEMS:
        raise WanSprintError(f"{name} takes up to {MAX_ITEMS} entries, in {MAX_TEXT} characters.")
    return items
