"""Draws progress bars on stderr, and defines the result that a subcommand prints on stdout."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from tqdm import tqdm

BAR = "{desc}: {percentage:3.0f}%|{bar:24}| {elapsed}{postfix}"


class CommandResult(NamedTuple):
    data: Mapping[str, object]  # --json prints this, so its keys are never renamed or removed.
    text: str
    has_failed: bool = False  # Part of the work has failed, and the result says which.


class Console:
    def __init__(self, quiet: bool) -> None:
        self._is_first_rank = os.environ.get("RANK", "0") == "0"  # Under torchrun only that one writes.
        self.quiet = quiet or not self._is_first_rank
        self._stage: str | None = None
        self._bar: tqdm | None = None

    def progress(self, stage: str, done: float, detail: str = "") -> None:
        """Moves a stage's bar to `done`, from 0 to 1. In a log file, it is redrawn only every few seconds."""
        if self.quiet:
            return
        if self._bar is None or stage != self._stage:
            self.close()
            interval = 0.1 if sys.stderr.isatty() else 5
            self._stage = stage
            self._bar = tqdm(desc=stage, total=1, bar_format=BAR, mininterval=interval, miniters=0)
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(min(done, 1) - self._bar.n)
        if done >= 1:
            self.close()

    def say(self, text: str) -> None:
        """Prints a line above the bar."""
        if self._is_first_rank:
            tqdm.write(text, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
