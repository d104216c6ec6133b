"""Reads a sheet of clips, as CSV or JSON Lines, into rows of text."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..util.errors import WanSprintError

MOST_BYTES = 16 << 20
MOST_ROWS = 10_000
DELIMITERS = ",;\t"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
NAME = "name"
REPEATABLE = "lora"
NOTE = "#"
FORMULA_ERROR = re.compile(r"#(N/A|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!|SPILL!|ERROR!)")


@dataclass
class Row:
    line: int
    cells: dict[str, list[str]] = field(default_factory=dict)
    """The texts that are not empty, by column. Only `lora` may have several."""
    fault: str | None = None

    @property
    def name(self) -> str:
        return re.sub(r"(?i)\.mp4$", "", self.cells.get(NAME, [""])[0])

    def add(self, column: str, text: str) -> None:
        text = text.strip().replace("\r\n", "\n")
        if not text or column.startswith(NOTE):
            return
        if not column:
            self.fault = f"{text[:40]!r} is in no column. Put text that has commas or semicolons in double quotes."
        elif FORMULA_ERROR.fullmatch(text):
            self.fault = f"{column} is {text}, which is a formula's error."
        elif column in self.cells and column != REPEATABLE:
            self.fault = f"{column} is given twice."
        else:
            self.cells.setdefault(column, []).append(text)


class Sheet(NamedTuple):
    rows: list[Row]
    delimiter: str = ","


def read_sheet(path: Path, columns: Collection[str]) -> Sheet:
    """`columns` are those that a row may have beside `name`. A row that cannot be read has a fault."""
    text = _text_of(path)
    columns = [NAME, *columns]
    if path.suffix.lower() in JSON_SUFFIXES:
        sheet = Sheet(list(_json_rows(path, text, columns)))
    else:
        sheet = _csv_sheet(path, text, columns)
    if not 0 < len(sheet.rows) <= MOST_ROWS:
        raise WanSprintError(f"{path.name} has {len(sheet.rows):,} clips, and a sheet has 1 to {MOST_ROWS:,}.")
    return sheet


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise WanSprintError(f"{path.name} is larger than {MOST_BYTES >> 20} MB. Split it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise WanSprintError(f"The sheet {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise WanSprintError(f"{path.name} is not UTF-8 text. In Excel, save it as CSV UTF-8.") from None


def _column(title: str) -> str:
    """Turns a title such as `Negative Prompt`, `--negative_prompt` or `LoRA 2` into its flag's name."""
    words = re.sub(r"[\s_-]+", "-", title.casefold()).strip("-")
    words = re.sub(r"^(negative|last|cfg|switch)(?=[a-z])", r"\1-", words)
    if re.fullmatch("(note|comment|remark)s?", words):
        return NOTE
    return REPEATABLE if re.fullmatch(rf"{REPEATABLE}(s|-?\d+)", words) else words


def _why_unknown(titles: Sequence[str], columns: Collection[str]) -> str | None:
    for title in titles:
        if _column(title) not in ("", *columns) and not _column(title).startswith(NOTE):
            return (
                f"{title.strip()[:40]!r} is no setting of one clip. Those are {', '.join(columns)}. "
                f"Start the title of a column of notes with {NOTE}."
            )
    return None


def _csv_sheet(path: Path, text: str, columns: Collection[str]) -> Sheet:
    lines = text.split("\n")
    start, delimiter = _find_header(path, lines, columns)
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line = start + 1
    try:
        titles = next(reader)
        header = [_column(title) for title in titles]
        cause = _why_unknown(titles, columns)
        if cause:
            raise WanSprintError(f"{path.name}, line {line}: {cause}")
        line = start + reader.line_num + 1
        for cells in reader:
            row = Row(line)
            line = start + reader.line_num + 1
            for index, cell in enumerate(cells):
                row.add(header[index] if index < len(header) else "", cell)
            if (row.cells or row.fault) and cells != titles:
                rows.append(row)
    except csv.Error as error:
        raise WanSprintError(
            f"{path.name}, line {line}: {error}. Close each quotation mark, and double those inside a quoted cell."
        ) from None
    return Sheet(rows, delimiter)


def _find_header(path: Path, lines: Sequence[str], columns: Collection[str]) -> tuple[int, str]:
    """Returns the index of the first line that has the title `name` and another known one, and its delimiter."""
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            titles = {_column(cell.replace('"', "")) for cell in line.split(delimiter)}
            if NAME in titles and len(titles.intersection(columns)) > 1:
                return index, delimiter
    raise WanSprintError(f"{path.name} has no header with the column name and a setting, such as name,prompt.")


def _json_rows(path: Path, text: str, columns: Collection[str]) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        raise WanSprintError(f"{path.name} is a JSON list. Write one object a line, with no brackets around them.")
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        row = Row(number)
        try:
            pairs = json.loads(line, object_pairs_hook=tuple, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, tuple):
            yield Row(number, fault="It is not one whole JSON object.")
            continue
        for title, value in pairs:
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str):
                    row.add(_column(title), item)
                elif item is not None and not _column(title).startswith(NOTE):
                    row.fault = f"{title[:40]} is neither text nor a number."
        row.fault = _why_unknown([title for title, _ in pairs], columns) or row.fault
        yield row
