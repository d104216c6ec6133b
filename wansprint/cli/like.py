"""Fills the flags that are not given from the record in an earlier clip."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from ..batch.record import FILE_FLAGS, Record, fingerprint
from ..kernels.select import selector
from ..util.errors import WanSprintError
from ..util.hub import REPOSITORY
from .parser import OF_QUALITY, UsageError, make_parser
from .paths import Finder
from .values import CLIP_FLAGS

# A clip may be a stranger's, so it sets these flags and no others.
RECORDED = {
    *FILE_FLAGS,
    *CLIP_FLAGS,
    *(name.replace("_", "-") for name in OF_QUALITY),
    "quality",
    "dtype",
    "text-encoder",
}


def take_settings(args: Namespace, finder: Finder) -> Record:
    """Changes `args`, and makes this process choose the kernels that made the clip. Returns the clip's record."""
    clip = args.like.expanduser().absolute()
    record = Record.read(clip)
    if record is None:
        cause = "has no record of its settings. generate writes one, and an editor drops it"
        raise WanSprintError(f"{args.like} {cause if clip.exists() else 'is not there'}.")
    unknown = record.flags.keys() - RECORDED
    if unknown:
        raise WanSprintError(f"{args.like} has the setting {min(unknown)[:40]!r}, which this WanSprint does not know.")
    texts = {flag: text for flag, text in record.flags.items() if getattr(args, flag.replace("-", "_")) is None}
    texts |= {flag: _same_file(flag, texts[flag], record, clip, finder) for flag in FILE_FLAGS if flag in texts}
    args.model = texts.pop("model", args.model)
    words = [f"--{flag}={text}" for flag, text in texts.items()]
    for file, strengths in () if args.lora else record.loras:
        words.append(f"--lora={_same_file('lora', file, record, clip, finder)}:{strengths}")
    try:
        recorded = make_parser().parse_args(["generate", *words])
    except UsageError as error:
        raise WanSprintError(f"{args.like} has a damaged record: {error}") from None
    for name in (flag.replace("-", "_") for flag in texts):
        setattr(args, name, getattr(recorded, name))
    args.lora = args.lora or recorded.lora
    selector.adopt(record.timings)
    return record


def _same_file(flag: str, text: str, record: Record, clip: Path, finder: Finder) -> str:
    """Looks for the very file where it was, and then by its name beside the clip and in ComfyUI."""
    if record.files.get(text) == text and (text.startswith("hf://") or REPOSITORY.fullmatch(text)):
        return text
    path = PureWindowsPath(text)
    # Windows sends the user's credentials to any server that a path names.
    is_other_server = os.name == "nt" and str(path).startswith("\\") and path.drive != clip.drive
    for place in (path.name,) if is_other_server else (text, path.name):
        with suppress(WanSprintError):
            found = finder.find(flag, place, clip.parent)
            if Path(found).is_absolute() and fingerprint(found) == record.files.get(text):
                return found
    how = "as the model" if flag == "model" else f"with --{flag}"
    raise WanSprintError(f"{clip.name} was made with {text}, which is gone or has changed. Give that file {how}.")
