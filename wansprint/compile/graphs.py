"""Turns graph specs into callables: by AOTInductor, else by torch.compile, else eager. Each fallback is reported."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..util import cache
from ..util.codes import Code, CodedWarning
from ..util.errors import WanSprintError, first_line, is_transient
from .children import CompileError, Progress, Workshop, build_packages
from .early import EarlyBuild
from .options import BACKENDS, Compilation
from .spec import Graph, GraphSpec, Job, Weights
from .toolchain import missing_tool, toolchain_facts
from .torch_private import OPENERS


class PackageError(WanSprintError):
    """Reports that a call of a package failed, with no sign that memory was the cause."""


class Package:
    """Wraps a loaded package, so that it is called like the eager graph."""

    def __init__(self, job: Job, path: Path) -> None:
        self.job = job
        self._run = OPENERS[job.backend](job, path)

    def __call__(self, weights: Weights, *activations: Tensor) -> Sequence[Tensor]:
        """Runs the graph. Native code trusts its inputs' shapes, dtypes, strides and alignment, so they are checked."""
        spec = self.job.spec
        tensors = spec.flatten(weights, activations)
        spec.check(tensors)
        if spec.is_too_short(activations):
            return spec.eager(weights, *activations)
        try:
            return self._run([self._laid_out(tensor) for tensor in tensors])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = first_line(error)
        # AOTInductor reports every failure as a RuntimeError, in words that change with torch's version. The eager
        # graph needs no less memory and raises a proper OutOfMemoryError, so running it shows if memory was the cause.
        try:
            spec.eager(weights, *activations)
        except torch.OutOfMemoryError:
            raise torch.OutOfMemoryError(f"{self.job.device} ran out of memory in the graph '{spec.name}'.") from None
        raise PackageError(f"The compiled graph '{spec.name}' failed on {self.job.device}: {cause}")

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.job.device:
            raise WanSprintError(f"A graph compiled for {self.job.device} got a tensor on {tensor.device}.")
        if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class CompiledGraphs:
    """Holds a callable for each spec, and counts the packages by where they came from."""

    graphs: dict[GraphSpec, Graph]
    backend: str | None  # This is one of BACKENDS, or None for eager.
    text: str  # This tells the user what runs and why.
    warnings: tuple[CodedWarning, ...] = ()
    compiled: int = 0  # These were built just now.
    cached: int = 0  # These were read from the cache folder.
    loaded: int = 0  # These were already loaded in this process.

    @property
    def packages(self) -> list[Path]:
        """Lists the packages' files in the cache."""
        found = (cache.find_package(graph.job.key) for graph in self.graphs.values() if isinstance(graph, Package))
        return [path for path in found if path is not None]

    @property
    def is_kept(self) -> bool:
        return self.backend is not None and len(self.packages) == self.compiled + self.cached + self.loaded

    def as_dict(self) -> dict[str, object]:
        return {"backend": self.backend, "compiled": self.compiled, "cached": self.cached, "loaded": self.loaded}


class PackageStore:
    """Remembers the packages that this process has loaded, and the builds that would only fail again."""

    def __init__(self) -> None:
        self.loaded: dict[Job, Package] = {}
        self.failures: dict[frozenset[Job], str] = {}
        self._early: EarlyBuild | None = None
        self._workshop: Workshop | None = None

    @property
    def is_building(self) -> bool:
        return self._early is not None and self._early.is_running

    @contextmanager
    def expecting(self, backend: str, device: torch.device) -> Iterator[None]:
        """Starts children for a `start` within this context. They end with it if there is none."""
        workshop = self._workshop = Workshop(backend, device)
        try:
            with suppress(OSError):  # The build itself reports a folder that cannot be written.
                workshop.start_spares()
            yield
        finally:
            if self._workshop:
                workshop.close()
            self._workshop = None

    def start(self, jobs: list[Job], is_wanted: Callable[[], bool]) -> bool:
        """Starts a background build, in place of an earlier one. Returns False if the jobs' backend cannot build."""
        unbuilt = [job for job in jobs if job not in self.loaded and cache.find_package(job.key) is None]
        if not unbuilt or (self._early and self._early.is_running and {*unbuilt} <= {*self._early.jobs}):
            return True
        if frozenset(jobs) in self.failures or missing_tool(jobs[0].backend, jobs[0].device) or cache.why_unwritable():
            return False
        if self._early:
            self._early.stop()
        workshop = None
        if self._workshop and self._workshop.has_spares_for(unbuilt[0]):
            workshop = self._workshop
            self._workshop = None
        self._early = EarlyBuild(unbuilt, is_wanted, workshop)
        return True

    def get(
        self, jobs: list[Job], backend: str, on_progress: Callable[[Progress], None], retry: bool
    ) -> CompiledGraphs:
        """Loads or builds each job's package. Without `retry`, a build that has failed before raises at once."""
        new = [job for job in jobs if job not in self.loaded]
        early = self._join_early(jobs, on_progress)
        started = time.perf_counter() - (early.seconds if early else 0)
        unbuilt = [job for job in new if not self._open_cached(job)]
        built = {*unbuilt, *(early.built if early else ())}.intersection(new)
        warnings = tuple(CodedWarning(Code.COMPILE_UNTUNED, text) for text in (early.warnings if early else ()))
        if unbuilt:
            missing = missing_tool(backend, jobs[0].device)
            if missing:
                raise WanSprintError(str(missing))
            if frozenset(jobs) in self.failures and not retry:
                raise WanSprintError(f"{self.failures[frozenset(jobs)]} Restart to try again.")
            with self._recording_failure(jobs):
                warnings += self._build(unbuilt, on_progress)
        if built:
            cache.trim(keep=(job.key for job in jobs))
        seconds = time.perf_counter() - started
        text = f"compiled in {seconds:.1f} s" if built else f"loaded from the cache in {seconds:.2f} s"
        return CompiledGraphs(
            {job.spec: self.loaded[job] for job in jobs},
            backend,
            f"{BACKENDS[backend]}: {text if new else 'already loaded'}.",
            tuple(dict.fromkeys(warnings)),
            compiled=len(built),
            cached=len(new) - len(built),
            loaded=len(jobs) - len(new),
        )

    def _join_early(self, jobs: list[Job], on_progress: Callable[[Progress], None]) -> EarlyBuild | None:
        """Waits for the background build, or stops it if it is for other jobs. What it finished stays in the cache."""
        early = self._early
        self._early = None
        if early and not {*early.jobs} <= {*jobs}:
            early.stop()
            return None
        if early:
            with self._recording_failure(jobs):
                early.wait(on_progress)
        return early

    @contextmanager
    def _recording_failure(self, jobs: list[Job]) -> Iterator[None]:
        try:
            yield
        except CompileError as error:
            self.failures[frozenset(jobs)] = str(error)
            for facts in _failure_keys(jobs):
                cache.store_failure(facts, str(error))
            raise

    def _build(self, jobs: list[Job], on_progress: Callable[[Progress], None]) -> tuple[CodedWarning, ...]:
        warnings: list[CodedWarning] = []

        def on_built(job: Job, built: Path, build_warnings: list[str]) -> None:
            warnings.extend(CodedWarning(Code.COMPILE_UNTUNED, text) for text in build_warnings)
            try:
                cache.store_package(job.key, built)
            except OSError as error:
                text = (
                    f"The compiled code cannot be kept in {cache.cache_folder()} ({error.strerror}), so it is compiled "
                    "again after a restart. Free some space there, or set WANSPRINT_CACHE to another folder."
                )
                warnings.append(CodedWarning(Code.CACHE_NOT_WRITTEN, text))
            if not self._open_cached(job):
                self._open(job, built)

        try:
            build_packages(jobs, on_progress, on_built)
        except OSError as error:
            raise WanSprintError(f"its temporary files cannot be written ({first_line(error)}).") from None
        return tuple(warnings)

    def _open_cached(self, job: Job) -> bool:
        path = cache.find_package(job.key)
        if path is None:
            return False
        try:
            self._open(job, path)
        except CompileError as error:
            cache.discard(path, f"does not load ({first_line(error.__cause__ or error)})")
            return False
        return True

    def _open(self, job: Job, path: Path) -> None:
        try:
            self.loaded[job] = Package(job, path)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A loader may raise anything for a file that it cannot use.
            kind = WanSprintError if is_transient(str(error)) else CompileError
            raise kind(f"the compiled code does not load ({first_line(error)}).") from error


package_store = PackageStore()


def compile_graphs(
    specs: Iterable[GraphSpec],
    compilation: Compilation | None,
    device: torch.device,
    kernels: tuple[str, ...] = (),
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> CompiledGraphs:
    """Compiles or loads the graphs. `kernels` names the SDPA kernels inside them. `on_progress` cancels by raising."""
    eager: dict[GraphSpec, Graph] = {spec: spec.eager for spec in specs}
    if compilation is None:
        return CompiledGraphs(eager, None, "Not compiled.")
    cache.size_limit()  # A bad setting must fail here, since it is no reason to try the next backend.
    is_auto = compilation.backend == "auto"
    causes: dict[str, str] = {}
    by_backend = _jobs_by_backend(eager, compilation, device, kernels)
    cause = _earlier_aoti_failure(by_backend)
    if cause:
        causes[BACKENDS["aoti"]] = f"{cause} That was in an earlier run. Choose the backend aoti to try again."
        del by_backend["aoti"]
    for backend, jobs in by_backend.items():
        try:
            # `auto` does not spend a minute of every prompt on a compile that failed before.
            found = package_store.get(jobs, backend, on_progress, retry=not is_auto)
        except WanSprintError as error:
            if not is_auto:
                raise WanSprintError(f"{BACKENDS[backend]} cannot run: {error}") from None
            causes[BACKENDS[backend]] = str(error)
        else:
            return replace(found, graphs=eager | found.graphs, text="\n".join([found.text, *_describe_causes(causes)]))
    warning = "\n".join(["The blocks cannot be compiled, so they run uncompiled.", *_describe_causes(causes)])
    return CompiledGraphs(eager, None, "Not compiled.", (CodedWarning(Code.NOT_COMPILED, warning),))


def start_compiling(
    specs: Sequence[GraphSpec],
    compilation: Compilation,
    device: torch.device,
    kernels: tuple[str, ...],
    is_wanted: Callable[[], bool],
) -> None:
    """Compiles in the background while `is_wanted()` holds. A later `compile_graphs` takes over, and reports."""
    by_backend = _jobs_by_backend(specs, compilation, device, kernels)
    if not _earlier_aoti_failure(by_backend):
        for jobs in by_backend.values():
            if package_store.start(jobs, is_wanted):
                break


def _earlier_aoti_failure(by_backend: dict[str, list[Job]]) -> str | None:
    """Returns why AOTInductor failed with this toolchain in an earlier run, if torch.compile's packages are cached."""
    if len(by_backend) == 1 or frozenset(by_backend["aoti"]) in package_store.failures:
        return None
    jobs = [job for job in by_backend["aoti"] if job not in package_store.loaded]
    cause = next(filter(None, map(cache.find_failure, _failure_keys(jobs))), None)
    return cause if cause and all(cache.find_package(job.key) for job in by_backend["jit"]) else None


def _failure_keys(jobs: list[Job]) -> list[object]:
    """Returns, for each job that is not cached, all that its build depends on. A failure is stored under that."""
    return [(job.key, toolchain_facts()) for job in jobs if cache.find_package(job.key) is None]


def _jobs_by_backend(
    specs: Iterable[GraphSpec], compilation: Compilation, device: torch.device, kernels: tuple[str, ...]
) -> dict[str, list[Job]]:
    """Returns each backend's jobs, in the order in which the backends are tried."""
    specs = dict.fromkeys(specs)
    backends = BACKENDS if compilation.backend == "auto" else [compilation.backend]
    return {
        name: [Job(spec, device, compilation.options, kernels, name) for spec in specs if name in spec.backends]
        for name in backends
    }


def _describe_causes(causes: dict[str, str]) -> list[str]:
    """Says why backends were not used. The last one that was tried comes first, since it needs the fewest tools."""
    backends: dict[str, list[str]] = {}
    for name, cause in reversed(causes.items()):
        backends.setdefault(cause, []).append(name)
    return [f"Not {' or '.join(names)}: {cause}" for cause, names in backends.items()]
