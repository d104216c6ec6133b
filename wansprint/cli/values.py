"""Parses the values of flags, and lists the flags of one clip, which are a sheet's columns too. It imports no torch."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# "0,8" may be 0.8 or a pair of strengths. One that ends in 0 or 1 is taken as a pair, such as 3,1 or 1,0.
DECIMAL_COMMA = re.compile(r"[-+]?\d+,(?![01]\Z)\d+")
# Among other numbers that have decimal commas, any such pair may be one too.
TWO_WHOLE_NUMBERS = re.compile(r"[-+]?\d+,\d+")
MOST_PIXELS = 16_384
MOST_FRAMES = 4093


def lora(text: str, has_decimal_commas: bool = False) -> tuple[str, float | tuple[float, ...]]:
    """Parses FILE, FILE:STRENGTH or FILE:HIGH,LOW into the file and its strength or strengths."""
    found = re.fullmatch(rf"(.+): ?({NUMBER}(?:, ?{NUMBER})*)", text, re.DOTALL | re.IGNORECASE)
    if found is None:
        return text, 1.0
    if (TWO_WHOLE_NUMBERS if has_decimal_commas else DECIMAL_COMMA).fullmatch(found[2]):
        high, low = found[2].split(",")
        raise argparse.ArgumentTypeError(
            f"the strength {found[2]} may be {high}.{low}, or {high} for the high-noise expert and {low} for the "
            f"low-noise one. Write :{high}.{low} or :{high}.0,{int(low)}.0"
        )
    strengths = tuple(map(float, found[2].split(",")))
    if len(strengths) > 2:
        raise argparse.ArgumentTypeError(f"{found[2]} is more than two strengths. Write fractions with a point")
    return found[1], strengths if len(strengths) > 1 else strengths[0]


def size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,5}) ?[x×*] ?(\d{1,5})", text.lower())
    if found is None or not all(0 < int(side) <= MOST_PIXELS for side in found.groups()):
        raise argparse.ArgumentTypeError(f"{text!r} is no size like 832x480, with up to {MOST_PIXELS} pixels a side")
    return int(found[1]), int(found[2])


def within(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        with suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is no {noun} from {least} to {most}")

    return convert


def tolerance_or_none(text: str) -> float | str:
    return text if text == "none" else within(float, 0, 1)(text)


def sampler(text: str) -> str:
    name = text.lower().replace("unipc", "uni_pc")
    if name not in ("euler", "uni_pc"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither euler nor uni_pc")
    return name


class ClipFlag(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str
    help: str


WHOLE = "N"
DECIMAL = "NUMBER"
CLIP_FLAGS = {
    "prompt": ClipFlag(str, "TEXT", "what the video shows"),
    "negative-prompt": ClipFlag(str, "TEXT", "used with --cfg above 1"),
    "image": ClipFlag(Path, "FILE", "the first frame. It is cropped to the video's shape"),
    "last-image": ClipFlag(Path, "FILE", "the last frame"),
    "size": ClipFlag(size, "WxH", "default: 832x480"),
    "frames": ClipFlag(within(int, 1, MOST_FRAMES), WHOLE, "4n + 1; default: 81"),
    "steps": ClipFlag(within(int, 1, 1000), WHOLE, "by default the model's usual ones, and 4 with Lightx2v"),
    "cfg": ClipFlag(within(float, 0, 100), DECIMAL, "by default the model's usual one, and 1 with Lightx2v"),
    "cfg-low": ClipFlag(within(float, 0, 100), DECIMAL, "the low-noise expert's cfg; by default --cfg"),
    "switch-step": ClipFlag(within(int, 0, 1000), WHOLE, "how many of the steps the high-noise expert takes"),
    "shift": ClipFlag(within(float, 0.01, 100), DECIMAL, "by default the official workflow's, or the folder's"),
    "sampler": ClipFlag(sampler, "NAME", "euler or uni_pc, for single files; by default the official workflow's"),
    "seed": ClipFlag(within(int, 0, 2**64 - 1), WHOLE, "default: 0"),
    "fps": ClipFlag(within(int, 1, 240), WHOLE, "default: 16, and 24 for the 5B model"),
}
