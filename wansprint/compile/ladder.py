"""From signatures to graphs that run: AOTInductor packages, else the eager functions, and never silently."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from ..attention.choice import fastest_kernels
from ..attention.probe import Site
from ..errors import WanSprintError, first_line
from ..model.block import BlockProgram, OpenProgram, chunk_tokens
from ..model.signature import BlockSignatures, Graph, Signature
from .cache import cache_folder, find_package
from .children import Progress, build_packages
from .job import Job
from .options import Compilation
from .package import Package
from .toolchain import missing_tool

_loaded: dict[Job, Package] = {}
# `auto` does not spend a minute of every prompt on a compile that failed before.
_failed: dict[frozenset[Job], str] = {}


@dataclass(frozen=True)
class Rung:
    graphs: dict[Signature, Graph]
    compiled: bool
    text: str
    """What runs and why, for the user."""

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
        return Rung(eager, False, "Eager, not compiled, which can be slower than stock. Add WanSprint Compile.")
    jobs = [Job(signature, device, compilation.options, kernels) for signature in eager]
    attempt = frozenset(jobs)
    if compilation.backend == "aoti" or attempt not in _failed:
        try:
            text = _load(jobs, on_progress)
        except WanSprintError as error:
            if compilation.backend == "aoti":
                raise WanSprintError(f"AOTInductor cannot run: {error}") from None
            _failed[attempt] = str(error)
        else:
            _failed.pop(attempt, None)
            return Rung({job.signature: _loaded[job] for job in jobs}, True, text)
    text = f"Fell back to eager, which can be slower than stock: {_failed[attempt]} Restart to try again."
    return Rung(eager, False, text)


def _load(jobs: list[Job], on_progress: Callable[[Progress], None]) -> str:
    started = time.perf_counter()
    new = [job for job in jobs if job not in _loaded]
    if not new:
        return f"AOTInductor: {len(jobs)} packages, already loaded."
    if unbuilt := [job for job in new if not _open(job)]:
        _build(unbuilt, on_progress)
        return f"AOTInductor: compiled {len(unbuilt)} of {len(jobs)} packages in {time.perf_counter() - started:.1f} s."
    return f"AOTInductor: {len(jobs)} packages, loaded from the cache in {time.perf_counter() - started:.2f} s."


def _build(jobs: list[Job], on_progress: Callable[[Progress], None]) -> None:
    if missing := missing_tool(jobs[0].device):
        raise WanSprintError(missing)
    try:
        build_packages(jobs, on_progress)
    except OSError as error:
        advice = "Free some disk space, or set WANSPRINT_CACHE to another folder."
        raise WanSprintError(f"the packages cannot be written ({first_line(error)}). {advice}") from None
    for job in jobs:
        if not _open(job):
            raise WanSprintError(f"the package {job.key} vanished from {cache_folder()}.")


def _open(job: Job) -> bool:
    path = find_package(job.key)
    if path is None:
        return False
    try:
        _loaded[job] = Package(job, path)
    except RuntimeError as error:
        raise WanSprintError(f"{path} does not load ({first_line(error)}). Delete it to compile again.") from None
    return True
