"""Turns the flags of the command and the cells of a row into a checked order for one clip."""

import argparse
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..batch.record import Record
from ..batch.sheet import Row, Sheet
from ..batch.worker import Order
from ..engine.renderer import Clip, ModelSource
from ..forecast.plan import SHORT_JOB_STEPS
from ..lora.request import Lora
from ..util.errors import WanSprintError, encodable
from ..util.video import read_image
from . import values
from .paths import Finder
from .values import CLIP_FLAGS, DECIMAL, WHOLE

COLUMNS = (*CLIP_FLAGS, "lora")
IMAGE_FLAGS = ("image", "last-image")
LIGHTX2V_STEPS = 4
WITH_COMMA = re.compile(r"\d*,\d+")
WHOLE_WITH_DECIMALS = re.compile(r"(\d+)[.,]00?")
# With one separator, as in 1.000, the number might have decimals.
IN_THOUSANDS = re.compile(r"\d{1,3}([.,'\s])\d{3}(\1\d{3})+")
SCIENTIFIC = re.compile(r"(?i)\d([.,]\d+)?e\+?\d+")

Values = Mapping[str, Any]
"""Parsed values, by their flags without the dashes."""


class Orders:
    def __init__(
        self, source: ModelSource, args: argparse.Namespace, finder: Finder, say: Callable[[str], None]
    ) -> None:
        self.notes: list[str] = []
        """What the user has been told, each thing once."""
        self._source = source
        self._finder = finder
        self._say = say
        given = {flag: getattr(args, flag.replace("-", "_")) for flag in COLUMNS}
        self._defaults = self._with_paths({flag: value for flag, value in given.items() if value is not None}, Path())
        self._read_images: set[Path] = set()
        for warning in source.warnings:
            self._note(f"Warning: {warning}")
        self._lightx2v = source.lightx2v_in(self._defaults["lora"])

    def of_flags(self, name: str) -> Order:
        return self._order(0, name, self._defaults)

    def of_row(self, row: Row, folder: Path, has_decimal_commas: bool) -> Order:
        """`folder` is the sheet's, from which its paths start."""
        parsed: dict[str, Any] = {}
        for flag in row.cells.keys() & COLUMNS:
            texts = row.cells[flag]
            try:
                parsed[flag] = _loras(texts, has_decimal_commas) if flag == "lora" else _value(flag, texts[0])
            except argparse.ArgumentTypeError as error:
                raise WanSprintError(f"{flag}: {error}.") from None
        return self._order(row.line, row.name, {**self._defaults, **self._with_paths(parsed, folder)})

    def _with_paths(self, given: Values, base: Path) -> Values:
        found: dict[str, Any] = {
            flag: Path(self._finder.find(flag, given[flag], base)) for flag in IMAGE_FLAGS if flag in given
        }
        if "lora" in given:
            loras = (each for each in given["lora"] if each[0].lower() != "none")
            found["lora"] = tuple(Lora(self._finder.find("lora", file, base), strength) for file, strength in loras)
        return {**given, **found}

    def _order(self, line: int, name: str, given: Values) -> Order:
        source = self._source
        if "prompt" not in given:
            raise WanSprintError("It has no prompt.")
        if any(encodable(text) != text for text in given.values() if isinstance(text, str)):
            raise WanSprintError("The prompt is not valid Unicode.")
        usual = source.usual_sampling()._asdict()
        lightx2v = source.lightx2v_in(given["lora"])
        is_short = given.get("steps", LIGHTX2V_STEPS if lightx2v else usual["steps"]) <= SHORT_JOB_STEPS
        if lightx2v and is_short:
            usual |= {"steps": LIGHTX2V_STEPS, "cfg": 1.0}
        settings = usual | {flag.replace("-", "_"): value for flag, value in given.items()}
        clip = Clip(name, **{"cfg_low": settings["cfg"], "fps": source.config.frames_per_second, **settings})
        self._check(clip)
        if lightx2v and is_short and not {"steps", "cfg"} <= given.keys():
            self._note(f"{lightx2v} is distilled, so it takes {clip.steps} steps at cfg {clip.cfg:g}.")
        record = Record.of(source.setup, clip)
        if self._lightx2v and is_short and not lightx2v:
            text = f"A row's LoRAs replace those of the command, so this clip has {clip.steps} steps without Lightx2v."
            self._note(f"Warning: line {line}: {text}")
            record = replace(record, warnings=[text])
        return Order(line, clip, record.public(), record.files)

    def _check(self, clip: Clip) -> None:
        self._source.check(clip)
        for path in (path for path in clip.images if path not in self._read_images):
            read_image(path)
            self._read_images.add(path)
        for text in self._source.check_loras(clip.lora):
            self._note(f"Warning: {text}")

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._say(text)


def has_decimal_commas(sheet: Sheet) -> bool:
    decimals = [flag for flag, each in CLIP_FLAGS.items() if each.metavar == DECIMAL]
    return any(
        WITH_COMMA.fullmatch(text) for row in sheet.rows for flag in decimals for text in row.cells.get(flag, ())
    )


def _value(flag: str, text: str) -> Any:
    """Parses a cell, with a number as a spreadsheet writes it, and a path as Windows copies it."""
    parse, kind, _ = CLIP_FLAGS[flag]
    whole = WHOLE_WITH_DECIMALS.fullmatch(text)
    if kind == WHOLE and SCIENTIFIC.fullmatch(text):
        raise argparse.ArgumentTypeError(f"the spreadsheet has rounded it to {text}. Format that column as text")
    if kind == WHOLE and whole:
        return parse(whole[1])
    if kind == WHOLE and IN_THOUSANDS.fullmatch(text):
        return parse(re.sub(r"\D", "", text))
    if kind == DECIMAL and WITH_COMMA.fullmatch(text):
        return parse(text.replace(",", "."))
    return parse(text.strip('"') if flag in IMAGE_FLAGS else text)


def _loras(texts: list[str], has_decimal_commas: bool) -> list[tuple[str, Any]]:
    lines = [line.strip().replace('"', "") for text in texts for line in text.splitlines() if line.strip()]
    return [values.lora(line, has_decimal_commas) for line in lines]
