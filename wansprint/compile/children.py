"""Builds packages side by side in child processes, which can be ended at any moment with their compilers."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..errors import WanSprintError
from .cache import check_writable, store_package
from .job import Job

log = logging.getLogger(__name__)

# A child and its parent speak through these files, in the child's folder.
JOB_FILE, STAGE_FILE, ERROR_FILE, PACKAGE_FILE, LOG_FILE = "job", "stage", "error", "package.pt2", "log"
STAGES = ("waiting", "starting", "exporting", "compiling", "checking", "done")
RAM_PER_CHILD = 3 << 30
MAX_CHILDREN = 3
# The path goes in by argument, since ComfyUI's portable Python ignores PYTHONPATH.
LAUNCHER = """import pathlib, sys
sys.path.append(sys.argv[1])
from wansprint.compile.worker import main
main(pathlib.Path.cwd(), int(sys.argv[2]))"""


@dataclass(frozen=True)
class Progress:
    stages: tuple[tuple[str, str], ...]
    """Each graph's name and stage."""
    seconds: float

    @property
    def fraction(self) -> float:
        return sum(STAGES.index(stage) for _, stage in self.stages) / (len(self.stages) * (len(STAGES) - 1))


class Child:
    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.folder = job, folder
        self.process: subprocess.Popen[bytes] | None = None
        self.stored = False

    def start(self) -> None:
        self.folder.mkdir()
        (self.folder / JOB_FILE).write_text(self.job.to_json(), encoding="utf-8")
        scratch = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), str(self.folder))
        # A pool of compile workers takes longer to start than a graph's few kernels take to build.
        environment = {**os.environ, **scratch, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, "-c", LAUNCHER, str(Path(__file__).parents[2]), str(os.getpid())]
        with (self.folder / LOG_FILE).open("wb") as output:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    @property
    def stage(self) -> str:
        return "waiting" if self.process is None else self._read(STAGE_FILE) or "starting"

    def collect(self) -> None:
        """Stores the package once the process has ended, or raises why there is none."""
        if self.process is None or self.process.poll() is None:
            return
        if self.stage != "done":
            log.warning("WanSprint: the compiler's output:\n%s", self._read(LOG_FILE)[-6000:])
            cause = self._read(ERROR_FILE) or f"its process ended with code {self.process.returncode}"
            raise WanSprintError(f"compiling '{self.job.signature.graph}' failed: {cause}. The log has the details.")
        store_package(self.job.key, self.folder / PACKAGE_FILE)
        self.stored = True

    def stop(self) -> None:
        if self.process is not None and self.process.poll() is None:
            kill_tree(psutil.Process(self.process.pid))
            self.process.wait()

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""


def build_packages(jobs: Sequence[Job], on_progress: Callable[[Progress], None]) -> None:
    """Fills the cache. `on_progress` is called before the first child starts, then ten times a second.

    It cancels by raising.
    """
    started = time.monotonic()
    at_once = max(1, min(MAX_CHILDREN, os.cpu_count() or 1, psutil.virtual_memory().available // RAM_PER_CHILD))
    check_writable()
    with ExitStack() as stack:
        # Not in the cache: Inductor 2.11 hands paths to the compiler unquoted, and the cache's may hold spaces.
        work = tempfile.TemporaryDirectory(prefix="wansprint-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(work))
        # The largest graph takes the longest, so it starts first.
        by_size = sorted(jobs, key=lambda job: -len(job.signature.inputs))
        children = [Child(job, folder / str(i)) for i, job in enumerate(by_size)]
        for child in children:
            stack.callback(child.stop)
        while unfinished := [child for child in children if not child.stored]:
            stages = tuple((child.job.signature.graph, child.stage) for child in children)
            on_progress(Progress(stages, time.monotonic() - started))
            time.sleep(0.1)
            for child in unfinished[:at_once]:
                if child.process is None:
                    child.start()
                child.collect()


def kill_tree(root: psutil.Process) -> None:
    family = [root]
    with suppress(psutil.NoSuchProcess):
        if root.pid != os.getpid():
            root.suspend()  # or it could start a compiler after the list is made
        family = [*root.children(recursive=True), root]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
