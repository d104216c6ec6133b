"""Which versions of torch, torchao and diffusers work together. pip does not know. Nothing here imports them."""

import importlib.metadata
import re
from contextlib import suppress

from .errors import WanSprintError

OLDEST_TORCH, OLDEST_TORCHAO = (2, 8), (0, 15)
TORCHAO = "torchao>=0.17,<0.18"
"""It works on every torch from 2.7 to 2.16."""
DIFFUSERS = "diffusers>=0.37,<0.38"
"""The first that imports beside it."""


def version_of(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def release_of(package: str) -> tuple[int, ...]:
    """Its major and minor version. Empty, and so below all others, if it is not installed."""
    return tuple(map(int, re.findall(r"\d+", version_of(package) or "")[:2]))


def check_torch() -> None:
    if () < release_of("torch") < OLDEST_TORCH:
        raise WanSprintError(
            "WanSprint needs torch {}.{} or later, and this is {}. ".format(*OLDEST_TORCH, version_of("torch"))
            + "Update torch in the way that you installed it, so that it stays a build for your card."
        )


def torchao_is_too_new() -> bool:
    """It then fails at import, and transformers, diffusers and PEFT with it."""
    return release_of("torchao") >= (0, 18) and () < release_of("torch") < (2, 10)


def torchao_fault() -> str | None:
    """What its version alone tells."""
    if torchao_is_too_new():
        return f"{version_of('torchao')} needs torch 2.10, and this is {version_of('torch')}"
    if () < release_of("torchao") < OLDEST_TORCHAO:
        return "{} is older than {}.{}".format(version_of("torchao"), *OLDEST_TORCHAO)
    return None


def beside_torchao() -> list[str]:
    """What torchao 0.16 and later need of pip as well, since diffusers 0.33 to 0.36 fails at import beside them.

    transformers is named, or pip could give diffusers a huggingface-hub that transformers refuses.
    """
    if not (0, 33) <= release_of("diffusers") <= (0, 36):
        return []
    return [DIFFUSERS, *(f"transformers=={version}" for version in filter(None, [version_of("transformers")]))]


def to_install() -> list[str]:
    """For pip. A torchao that imports is never replaced, since other programs may need that very version."""
    if torchao_is_too_new() or (release_of("torch") >= OLDEST_TORCH and not release_of("torchao")):
        return [TORCHAO, *beside_torchao()]
    return beside_torchao() if release_of("torchao") >= (0, 16) else []
