"""Speculatively builds packages into the cache, while the host does other work."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path

from ..util.cache import store_package
from ..util.errors import WanSprintError
from .children import CompileError, Progress, Workshop, build_packages
from .spec import Job


class EarlyBuild:
    """Runs the builds in a thread while `is_wanted()` holds. What it leaves undone is built when it is needed."""

    def __init__(self, jobs: Sequence[Job], is_wanted: Callable[[], bool], workshop: Workshop | None = None) -> None:
        self.jobs = jobs
        self._workshop = workshop
        self._is_wanted = is_wanted
        self.built: list[Job] = []
        self.warnings: list[str] = []
        self.failure: WanSprintError | None = None
        self.seconds = 0.0
        self._progress: Progress | None = None
        self._is_stopped = False
        self._thread = threading.Thread(target=self._build, name="wansprint-compile", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, on_progress: Callable[[Progress], None]) -> None:
        """Waits for the builds, and raises their failure. `on_progress` cancels by raising."""
        is_awaited = self.is_running
        try:
            while self.is_running:
                if self._progress:
                    on_progress(self._progress)
                self._thread.join(0.1)
        finally:
            self.stop()
        # A transient failure from before the wait is ignored, since the host's own use of memory may have caused it.
        if self.failure and (is_awaited or isinstance(self.failure, CompileError)):
            raise self.failure

    def stop(self) -> None:
        self._is_stopped = True
        self._thread.join()

    def _build(self) -> None:
        started = time.perf_counter()
        try:
            build_packages(self.jobs, self._on_progress, self._on_built, self._workshop)
        except (CancelledError, OSError):
            pass
        except WanSprintError as error:
            self.failure = error
        self.seconds = time.perf_counter() - started

    def _on_progress(self, progress: Progress) -> None:
        self._progress = progress
        if self._is_stopped or not self._is_wanted():
            raise CancelledError

    def _on_built(self, job: Job, built: Path, warnings: list[str]) -> None:
        store_package(job.key, built)
        self.built.append(job)
        self.warnings += warnings
