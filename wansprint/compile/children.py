"""Builds packages in parallel child processes, which can be killed at any moment together with their compilers."""

import itertools
import logging
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..util.cache import cache_folder
from ..util.errors import WanSprintError, is_transient
from ..util.libraries import python_command
from . import janitor
from .spec import Job

log = logging.getLogger(__name__)

# A child and its parent communicate through these files in the child's folder.
JOB_FILE = "job"
STAGE_FILE = "stage"
PACKAGE_FILE = "package"
ERROR_FILE = "error"
WARNINGS_FILE = "warnings"
LOG_FILE = "log"
STAGES = ("waiting", "starting", "exporting", "compiling", "checking", "done")
PARENTS_TRITON_CACHE = "WANSPRINT_PARENTS_TRITON_CACHE"
POLL_SECONDS = 0.1
RAM_PER_CHILD = 3 * 2**30
VRAM_PER_CHILD = 2560 * 2**20
MAX_CHILDREN = 3
# The child imports this copy of the engine by its path, since a wheel of another release may be installed too.
LAUNCHER = """import importlib.util, pathlib, sys
spec = importlib.util.spec_from_file_location("wansprint", sys.argv[1])
spec.loader.exec_module(sys.modules.setdefault("wansprint", importlib.util.module_from_spec(spec)))
from wansprint.compile.worker import main
main(pathlib.Path.cwd(), sys.argv[2])"""

OnBuilt = Callable[[Job, Path, list[str]], None]
"""Receives a job, the path of its new package, and the warnings of the build."""


class CompileError(WanSprintError):
    """Reports a build failure that a retry would repeat."""


@dataclass(frozen=True)
class Progress:
    stages: tuple[str, ...]  # Each graph has one of STAGES here.
    seconds: float

    @property
    def fraction(self) -> float:
        return sum(STAGES.index(stage) for stage in self.stages) / (len(self.stages) * (len(STAGES) - 1))

    @property
    def text(self) -> str:
        return f"{self.seconds:.0f} s ({', '.join(self.stages)})"


class Child:
    """Runs `worker.py` in a folder of its own. The process imports the compiler while it waits for its one job."""

    def __init__(self, backend: str, device: torch.device, folder: Path) -> None:
        self.folder = folder
        self.collected = False
        folder.mkdir()
        scratch = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), str(folder))
        # A pool of compile workers takes longer to start than a graph's few kernels take to build.
        environment = {**os.environ, **scratch, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        environment[PARENTS_TRITON_CACHE] = os.environ.get("TRITON_CACHE_DIR", "")
        if sys.flags.no_user_site:  # The Pythons that Inductor starts do not inherit the flag -s.
            environment["PYTHONNOUSERSITE"] = "1"
        if backend == "jit" and device.type != "cpu":
            environment["CXX"] = "no-cpu-kernels"  # A stray CPU kernel then fails on every machine, not only on some.
        command = [*python_command(), "-c", LAUNCHER, str(Path(__file__).parents[1] / "__init__.py"), str(device)]
        with (folder / LOG_FILE).open("wb") as output:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def give(self, job: Job) -> None:
        self.job = job
        unfinished = self.folder / f"{JOB_FILE}.partial"
        unfinished.write_bytes(pickle.dumps(job))
        unfinished.replace(self.folder / JOB_FILE)

    @property
    def stage(self) -> str:
        return "done" if self.collected else self._read(STAGE_FILE) or "starting"

    def collect(self, on_built: OnBuilt) -> None:
        """Passes the package to `on_built` if the process has ended, or raises the cause of its failure."""
        if self.process.poll() is None:
            return
        if self.stage != "done":
            raise self._failure(self.process.returncode)
        on_built(self.job, self.folder / f"{PACKAGE_FILE}{self.job.suffix}", self._read(WARNINGS_FILE).splitlines())
        self.collected = True
        shutil.rmtree(self.folder, ignore_errors=True)

    def stop(self) -> None:
        if self.process.poll() is None:
            janitor.kill_tree(psutil.Process(self.process.pid))
            self.process.wait()

    def _failure(self, code: int) -> WanSprintError:
        log.warning("WanSprint: the compiler's output:\n%s", self._read(LOG_FILE)[-6000:])
        failed = f"compiling '{self.job.spec.name}' failed"
        cause = self._read(ERROR_FILE)
        if not cause:
            return WanSprintError(f"{failed}: its process was killed or crashed (code {code}), as when RAM runs out.")
        kind = WanSprintError if is_transient(cause) else CompileError
        return kind(f"{failed}: {cause}. The log has the details.")

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""


class Workshop(ExitStack):
    """Holds the children for one backend and device, and their folder. Closing it ends them all."""

    def __init__(self, backend: str, device: torch.device) -> None:
        super().__init__()
        self.backend = backend
        self.device = device
        self._folder: Path | None = None
        self._numbers = itertools.count()
        self._spares: list[Child] = []

    def start_spares(self) -> None:
        """Starts children before their jobs are known. Their imports take a quarter of a compile's time."""
        self._spares = [self._new_child() for _ in range(_max_parallel_builds(self.device))]

    def has_spares_for(self, job: Job) -> bool:
        return bool(self._spares) and (job.backend, job.device) == (self.backend, self.device)

    def start(self, job: Job) -> Child:
        child = self._spares.pop() if self._spares else self._new_child()
        child.give(job)
        return child

    def most_at_once(self) -> int:
        return len(self._spares) or _max_parallel_builds(self.device)

    def _new_child(self) -> Child:
        self._folder = self._folder or self.enter_context(workspace())
        child = Child(self.backend, self.device, self._folder / str(next(self._numbers)))
        self.callback(child.stop)
        return child


def build_packages(
    jobs: Sequence[Job], on_progress: Callable[[Progress], None], on_built: OnBuilt, workshop: Workshop | None = None
) -> None:
    """Builds all jobs. `on_progress` runs before any child starts, then ten times a second, and cancels by raising."""
    started = time.monotonic()
    # The largest graph takes the longest, so it starts first.
    waiting = sorted(jobs, key=lambda job: -len(job.spec.inputs))
    children: list[Child] = []
    at_once = 0
    with workshop or Workshop(jobs[0].backend, jobs[0].device) as workshop:
        while waiting or not all(child.collected for child in children):
            stages = (*(child.stage for child in children), *("waiting" for _ in waiting))
            on_progress(Progress(stages, time.monotonic() - started))
            at_once = at_once or workshop.most_at_once()  # The first `on_progress` may free memory.
            time.sleep(POLL_SECONDS)
            while waiting and sum(not child.collected for child in children) < at_once:
                children.append(workshop.start(waiting.pop(0)))
            for child in children:
                if not child.collected:
                    child.collect(on_built)


def _max_parallel_builds(device: torch.device) -> int:
    limits = [MAX_CHILDREN, os.cpu_count() or 1, psutil.virtual_memory().available // RAM_PER_CHILD]
    if device.type == "cuda":
        limits.append(torch.cuda.mem_get_info(device)[0] // VRAM_PER_CHILD)
    return max(1, min(limits))


@contextmanager
def workspace() -> Iterator[Path]:
    """Yields a temporary folder for builds. A janitor process cleans it up even if this process is killed."""
    places = [Path(tempfile.gettempdir()), cache_folder()]
    if os.name == "posix":
        places.append(Path("/tmp"))
    for place in places:
        _remove_stale_workspaces(place)
    # Inductor passes paths to the C++ compiler unquoted, so a path without spaces or brackets is preferred.
    plain = (place for place in places if re.fullmatch(r"[\w./\\:~-]+", str(place)) and _is_writable(place))
    prefix = f"wansprint-{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=next(plain, None), ignore_cleanup_errors=True) as folder:
        command = [*python_command(), janitor.__file__, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
            try:
                yield Path(folder)
            finally:
                process.communicate(b"\n")


def _remove_stale_workspaces(place: Path) -> None:
    """Removes the folders of servers that were killed together with their janitors."""
    with suppress(OSError):
        for path in place.glob("wansprint-*"):
            found = re.fullmatch(r"wansprint-(\d+)-\w{8}", path.name)
            if found and not psutil.pid_exists(int(found[1])):
                shutil.rmtree(path, ignore_errors=True)


def _is_writable(place: Path) -> bool:
    try:
        tempfile.TemporaryFile(dir=place).close()
    except OSError:
        return False
    return True
