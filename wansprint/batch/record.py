"""What an mp4 records of its making, as docs/command-line.md has it. It is JSON in the file's comment."""

import functools
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..engine.recipe import settings_for
from ..engine.renderer import Clip, Setup
from ..lora.request import Lora
from ..util.errors import WanSprintError
from ..util.tensor_file import stamp_of
from ..util.versions import __version__
from ..util.video import comment_of

RECORD_FORMAT = 1
FILE_FLAGS = ("model", "model-low", "umt5", "vae", "image", "last-image")
IN_FOLDERS = ("*.json", "*/*.json", "*/*.safetensors")
# A larger file is known by its size and so many pieces, which takes milliseconds where all of it takes a minute.
PIECES = 256
PIECE_BYTES = 128 << 10


@dataclass(frozen=True)
class Record:
    name: str
    flags: Mapping[str, str]
    """Each setting as it is typed after its flag, but for the LoRAs."""
    loras: list[tuple[str, str]]
    """Each LoRA's file and its strengths."""
    files: Mapping[str, str]
    """The fingerprint of each file."""
    chosen: Mapping[str, Any]
    """What ran, and on which card and versions."""
    timings: Mapping[str, Mapping[str, float]]
    """The timings that chose the kernels."""
    seconds: float
    warnings: list[str]

    @staticmethod
    def of(setup: Setup, clip: Clip) -> "Record":
        """Makes the record of a clip that is still to be rendered."""
        usual = vars(settings_for(setup.quality))
        values = {name: getattr(setup, name) for name in ("model", "model_low", "umt5", "vae", "quality", "dtype")}
        values |= {
            name: "none" if own is None else own for name, own in vars(setup.settings).items() if own != usual[name]
        }
        values |= {name: value for name, value in vars(clip).items() if name not in ("name", "lora")}
        values["size"] = "x".join(map(str, clip.size))
        values["cfg_low"] = None if clip.cfg_low == clip.cfg else clip.cfg_low
        values["text_encoder"] = None if setup.text_encoder == "none" else setup.text_encoder
        flags = {name.replace("_", "-"): str(value) for name, value in values.items() if value is not None}
        loras = [(str(lora.source), _strengths(lora)) for lora in clip.lora]
        paths = [*(flags[flag] for flag in FILE_FLAGS if flag in flags), *(path for path, _ in loras)]
        return Record(clip.name, flags, loras, {path: fingerprint(path) for path in paths}, {}, {}, 0.0, [])

    @staticmethod
    def read(path: Path) -> "Record | None":
        """Returns None for a file that is no mp4 with a whole record."""
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            stored = json.loads(comment_of(path))["wansprint"]
            if stored["format"] == RECORD_FORMAT:
                return Record(
                    str(stored["name"]),
                    {flag: str(text) for flag, text in stored["flags"].items()},
                    [(str(file), str(strengths)) for file, strengths in stored["loras"]],
                    dict(stored["files"]),
                    dict(stored["chosen"]),
                    {key: {name: float(s) for name, s in each.items()} for key, each in stored["timings"].items()},
                    float(stored["seconds"]),
                    list(map(str, stored["warnings"])),
                )
        return None

    def public(self) -> "Record":
        """Returns the record with `~` for the home folder. People pass clips on, and it has the user's name."""
        return replace(
            self,
            flags={flag: _from_home(text) if flag in FILE_FLAGS else text for flag, text in self.flags.items()},
            loras=[(_from_home(path), strengths) for path, strengths in self.loras],
            files={_from_home(path): digest for path, digest in self.files.items()},
        )

    def as_comment(self) -> str:
        return json.dumps({"wansprint": {"format": RECORD_FORMAT, "version": __version__, **vars(self)}})

    def is_same_clip(self, other: "Record") -> bool:
        """Tells whether both have the same settings and files. A file may have been moved or renamed."""
        return self._identity() == other._identity()

    def _identity(self) -> object:
        flags = {flag: self.files.get(text) if flag in FILE_FLAGS else text for flag, text in self.flags.items()}
        return flags, sorted((str(self.files.get(path)), strengths) for path, strengths in self.loras)


def fingerprint(place: str) -> str:
    """Identifies a file or a folder by its content. Anything else, such as a Hub id, stands for itself."""
    path = Path(place)
    if not (path.is_absolute() and path.exists()):
        return place
    files = sorted(file for pattern in IN_FOLDERS for file in path.glob(pattern)) if path.is_dir() else [path]
    try:
        digests = [_digest(file, stamp_of(file)) for file in files]
    except OSError as error:
        raise WanSprintError(f"{path} cannot be read: {error.strerror}.") from None
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


@functools.cache
def _digest(path: Path, stamp: object) -> bytes:
    size = path.stat().st_size
    digest = hashlib.sha256(size.to_bytes(8, "little"))
    with path.open("rb") as file:
        for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
            file.seek(start)
            digest.update(file.read(PIECE_BYTES))
    return digest.digest()


def _strengths(lora: Lora) -> str:
    strengths = lora.strength if isinstance(lora.strength, tuple) else [lora.strength]
    return ",".join(dict.fromkeys(str(float(strength)) for strength in strengths))


def _from_home(text: str) -> str:
    path = Path(text)
    return str("~" / path.relative_to(Path.home())) if path.is_relative_to(Path.home()) else text
