"""The folder that a sheet's clips go to. The clips' own records say what is done."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ..util.errors import WanSprintError, cause_of, encodable
from ..util.libraries import required
from ..util.new_file import check_writable, new_file
from .record import Record
from .sheet import Row, Sheet
from .worker import Finished

SUFFIX = ".mp4"
RESULTS = "_wansprint_results.csv"
LOCK = ".wansprint.lock"
DRAFT = ".wansprint.partial"
MOST_NAME_BYTES = 200
# Windows' rules hold everywhere, so that a sheet and its folder can go to any machine.
NOT_IN_NAMES = re.compile(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]|^\.')
DEVICE_NAME = re.compile(r"(?i)(con|prn|aux|nul|conin\$|conout\$|com[\d¹²³]|lpt[\d¹²³]) *(\..*)?")
# A spreadsheet runs a cell that starts so, and may split cells at another character than we do.
FORMULA_START = re.compile(r'(^|[,;\t\r\n])(?=[\s"]*[=+@-])')
WAITING = "waiting"
DONE = "done"
FAILED = "failed"


@dataclass
class RowOutcome:
    """One line of the results."""

    line: int
    file: str
    outcome: str = WAITING
    seconds: float | None = None
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


class ClipFolder:
    def __init__(self, path: Path, sheet_path: Path, sheet: Sheet) -> None:
        self.path = path
        self.results = path / (sheet_path.stem + RESULTS)
        self.outcomes = {row.line: RowOutcome(row.line, row.name and row.name + SUFFIX) for row in sheet.rows}
        self.why_no_results: str | None = None
        self._delimiter = sheet.delimiter
        self._first_lines = {_folded(row.name): row.line for row in reversed(sheet.rows)}
        self._versions: defaultdict[str, list[Path]] = defaultdict(list)
        """The files that may be a clip of each name."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second run out, which would render the same rows. The system frees the lock of a killed run."""
        library = required("filelock")
        check_writable(self.path)
        lock = library.FileLock(self.path / LOCK, timeout=0)
        try:
            lock.acquire()
        except library.Timeout:
            raise WanSprintError(f"Another run is rendering into {self.path}. Wait for it, or use --workers.") from None
        try:
            (self.path / DRAFT).unlink(missing_ok=True)
            for path in sorted(path for path in self.path.iterdir() if path.suffix.lower() == SUFFIX):
                for name in {path.stem, re.sub(r"_\d+$", "", path.stem)}:
                    self._versions[_folded(name)].append(path)
            yield
        finally:
            lock.release()

    def check_name(self, row: Row) -> None:
        name = row.name
        wrong = NOT_IN_NAMES.search(name)
        if not name:
            raise WanSprintError("It has no name.")
        if wrong:
            raise WanSprintError(f"Its name has {wrong[0]!r} where a file's name cannot. Clips go in one folder.")
        if DEVICE_NAME.fullmatch(name):
            raise WanSprintError(f"Windows keeps the name {name} for a device. Choose another.")
        if len(name.encode()) > MOST_NAME_BYTES:
            raise WanSprintError(f"Its name is longer than {MOST_NAME_BYTES} bytes.")
        if self._first_lines[_folded(name)] != row.line:
            raise WanSprintError(f"Line {self._first_lines[_folded(name)]} has the name {name} too.")

    def find(self, line: int, wanted: Record) -> bool:
        """Looks whether an earlier run has made this clip, and if so takes its outcome from there."""
        for path in self._versions[_folded(wanted.name)]:
            record = Record.read(path)
            if record and _folded(record.name) == _folded(wanted.name) and record.is_same_clip(wanted):
                self._done(line, path, record)
                return True
        return False

    def fail(self, line: int, error: Exception) -> None:
        self.outcomes[line].outcome = FAILED
        self.outcomes[line].error = cause_of(error)

    def store(self, finished: Finished) -> None:
        if finished.error:
            self.fail(finished.line, finished.error)
        else:
            with new_file(self.path, self._names(finished.record.name), len(finished.video), DRAFT) as target:
                target.file.write(finished.video)
            self._done(finished.line, target.path, finished.record)
        self.write_results()

    def write_results(self) -> None:
        """Replaces the results whole. Excel locks a file that it shows, and that must not stop the clips."""
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._delimiter)
        writer.writerow(vars(RowOutcome(0, "")))
        writer.writerows(map(self._cells, self.outcomes.values()))
        draft = self.path / DRAFT
        try:
            draft.unlink(missing_ok=True)  # It may still be a second name of the last clip.
            draft.write_bytes(encodable(text.getvalue()).encode("utf-8-sig"))
            draft.replace(self.results)
            self.why_no_results = None
        except OSError as error:
            self.why_no_results = f"{self.results} is not up to date: {error.strerror}. Close it, and run this again."
            with suppress(OSError):
                draft.unlink()

    def count(self, outcome: str) -> int:
        return sum(each.outcome == outcome for each in self.outcomes.values())

    def _done(self, line: int, path: Path, record: Record) -> None:
        self.outcomes[line] = RowOutcome(line, path.name, DONE, record.seconds, record.warnings)

    def _names(self, name: str) -> Iterator[str]:
        """Yields the clip's own name, and then numbered ones after its newest version that no other row has."""
        numbers = (
            path.stem.rpartition("_")[2] for path in self._versions[_folded(name)] if self._is_version(path, name)
        )
        newest = max(map(int, numbers), default=1)
        if newest == 1:
            yield name + SUFFIX
        numbered = (f"{name}_{number}" for number in count(newest + 1))
        yield from (each + SUFFIX for each in numbered if _folded(each) not in self._first_lines)

    def _is_version(self, path: Path, name: str) -> bool:
        record = Record.read(path) if _folded(path.stem) != _folded(name) else None
        return record is not None and _folded(record.name) == _folded(name)

    def _cells(self, each: RowOutcome) -> Sequence[object]:
        seconds = "" if each.seconds is None else f"{each.seconds:.1f}"
        seconds = seconds.replace(".", ",") if self._delimiter == ";" else seconds
        file, warnings, error = (
            FORMULA_START.sub(r"\1'", text) for text in (each.file, " ".join(each.warnings), each.error or "")
        )
        return each.line, file, each.outcome, seconds, warnings, error


def _folded(name: str) -> str:
    """Returns the name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()
