"""From signatures to graphs that run: AOTInductor, else torch.compile, else the eager functions, and never silently."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from ..attention.choice import fastest_kernels
from ..attention.probe import Site
from ..errors import WanSprintError, first_line
from ..model.block import BlockProgram, OpenProgram, chunk_tokens
from ..model.signature import BlockSignatures, Graph, Signature
from .cache import cache_folder, discard, find_package, size_limit, store_package, trim
from .children import CompileError, Progress, build_packages
from .job import Job
from .options import BACKENDS, Compilation
from .package import Package
from .toolchain import lack_for

_loaded: dict[Job, Package] = {}
# `auto` does not spend a minute of every prompt on a compile that failed before.
_failed: dict[frozenset[Job], str] = {}


@dataclass(frozen=True)
class Rung:
    graphs: dict[Signature, Graph]
    backend: str | None
    """One of BACKENDS, or None for eager."""
    text: str
    """What runs and why, for the user."""
    warnings: tuple[str, ...] = ()

    @property
    def compiled(self) -> bool:
        return self.backend is not None

    @property
    def packages(self) -> list[Path]:
        """Its files in the cache."""
        found = (find_package(graph.job.key) for graph in self.graphs.values() if isinstance(graph, Package))
        return [path for path in found if path is not None]

    def block_program(self, signatures: BlockSignatures, site: Site) -> BlockProgram:
        """`site` is that of its self-attention."""
        before, after, config = self.graphs[signatures.before], self.graphs[signatures.after], signatures.before.config
        assert config is not None
        chunk = chunk_tokens(site.device, self.compiled)
        return BlockProgram(before, after, config.heads, chunk, fastest_kernels(site))

    def open_program(self, signatures: BlockSignatures, device: torch.device) -> OpenProgram:
        before, middle, feed = (self.graphs[s] for s in (signatures.before, signatures.middle, signatures.feed))
        return OpenProgram(before, middle, feed, chunk_tokens(device, self.compiled))


def choose_rung(
    signatures: Iterable[Signature],
    compilation: Compilation | None,
    device: torch.device,
    kernels: tuple[str, ...],
    on_progress: Callable[[Progress], None],
) -> Rung:
    eager: dict[Signature, Graph] = {signature: signature.eager for signature in signatures}
    if compilation is None:
        return Rung(eager, None, "Eager, not compiled. WanSprint Compile makes it faster.")
    size_limit()  # a bad setting fails now, and is no reason to step down
    causes: dict[str, str] = {}
    for backend in BACKENDS if compilation.backend == "auto" else [compilation.backend]:
        # The stem is one product. A Python wrapper cannot work out its sizes, which are twice a symbol.
        wanted = [signature for signature in eager if backend == "aoti" or signature.graph != "stem"]
        jobs = [Job(signature, device, compilation.options, kernels, backend) for signature in wanted]
        try:
            text, warnings = _try(jobs, on_progress, again=compilation.backend != "auto")
        except WanSprintError as error:
            if compilation.backend != "auto":
                raise WanSprintError(f"{BACKENDS[backend]} cannot run: {error}") from None
            causes[BACKENDS[backend]] = str(error)
        else:
            graphs = eager | {job.signature: _loaded[job] for job in jobs}
            return Rung(graphs, backend, "\n".join([f"{BACKENDS[backend]}: {text}", *_passed_over(causes)]), warnings)
    return Rung(eager, None, "Eager, not compiled.", ("\n".join(["Fell back to eager.", *_passed_over(causes)]),))


def failures() -> list[str]:
    return list(_failed.values())


def _passed_over(causes: dict[str, str]) -> list[str]:
    """The next rung up comes first."""
    names: dict[str, list[str]] = {}
    for name, cause in reversed(causes.items()):
        names.setdefault(cause, []).append(name)
    return [f"Not {' or '.join(some)}: {cause}" for cause, some in names.items()]


def _try(jobs: list[Job], on_progress: Callable[[Progress], None], again: bool) -> tuple[str, tuple[str, ...]]:
    attempt, started = frozenset(jobs), time.perf_counter()
    if not (new := [job for job in jobs if job not in _loaded]):
        return f"{len(jobs)} packages, already loaded.", ()
    if not (unbuilt := [job for job in new if not _open_cached(job)]):
        return f"{len(jobs)} packages, loaded from the cache in {time.perf_counter() - started:.2f} s.", ()
    if lack := lack_for(jobs[0].backend, jobs[0].device):
        raise WanSprintError(str(lack))
    if attempt in _failed and not again:
        raise WanSprintError(f"{_failed[attempt]} Restart to try again.")
    try:
        warnings = _build(unbuilt, on_progress)
    except CompileError as error:
        _failed[attempt] = str(error)
        raise
    trim(keep=(job.key for job in jobs))
    return f"compiled {len(unbuilt)} of {len(jobs)} packages in {time.perf_counter() - started:.1f} s.", warnings


def _build(jobs: list[Job], on_progress: Callable[[Progress], None]) -> tuple[str, ...]:
    unkept = []

    def keep(job: Job, built: Path) -> None:
        try:
            store_package(job.key, built)
        except OSError as error:
            unkept.append(
                f"The packages cannot be kept in {cache_folder()} ({error.strerror}), so they are compiled again "
                "after a restart. Free some space there, or set WANSPRINT_CACHE to another folder."
            )
        if not _open_cached(job):
            try:
                _loaded[job] = Package(job, built)
            except Exception as error:
                raise CompileError(f"its package does not load ({first_line(error)}).") from error

    try:
        build_packages(jobs, on_progress, keep)
    except OSError as error:
        raise WanSprintError(f"its temporary files cannot be written ({first_line(error)}).") from None
    return tuple(unkept[:1])


def _open_cached(job: Job) -> bool:
    if (path := find_package(job.key)) is None:
        return False
    try:
        _loaded[job] = Package(job, path)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a loader may raise anything for a file that it cannot use
        discard(path, f"does not load ({first_line(error)})")
        return False
    return True
