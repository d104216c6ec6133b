"""A worker as a Ray actor. Ray shows it only its own card, so it is cuda:0 in every worker, with the same packages."""

from collections.abc import Mapping, Sequence
from queue import SimpleQueue
from typing import NamedTuple

import torch

from ..compile.graphs import package_store
from ..compile.spec import machine_key
from ..engine.renderer import CardShare, Clip, Setup
from ..engine.reporter import no_progress
from ..kernels.select import selector
from ..util import cache
from ..util.devices import device_name, device_named
from ..util.errors import WanSprintError, cause_of
from ..util.versions import __version__
from .sources import open_source
from .worker import Finished, Order, Worker


class WorkerKind(NamedTuple):
    """Workers with one kind of card share their kernels' timings. With one kind of machine, they share packages too."""

    card: str
    machine: str


class Prepared(NamedTuple):
    timings: Mapping[str, Mapping[str, float]]
    packages: Mapping[str, bytes]
    """The compiled packages, by their names in the cache."""
    group_size: int = 1
    text: str = ""


class RayWorker:
    """One thread runs `render` while another waits in `collect`."""

    def __init__(self, setup: Setup, device: str, share: float, threads: int) -> None:
        self._setup = setup
        self._device = device
        self._share = share
        self._finished: SimpleQueue[Finished] = SimpleQueue()
        torch.set_num_threads(threads)

    def kind(self, version: str) -> WorkerKind:
        if version != __version__:
            raise WanSprintError(f"It has WanSprint {__version__}, and this machine has {version}.")
        device = device_named(self._device)
        return WorkerKind(device_name(device), machine_key(device))

    def prepare(self, first: Clip, largest: Clip, shared: Prepared) -> Prepared:
        selector.adopt(shared.timings)
        for name, content in shared.packages.items():
            cache.adopt_package(name, content)
        place = CardShare(device_named(self._device), self._share)
        self._worker = Worker(open_source(self._setup), place, self._finished.put, no_progress)
        renderer = self._worker.renderer
        renderer.prepare(first, largest)
        paths = filter(None, (cache.find_package(job.key) for job in package_store.loaded))
        packages = {path.name: path.read_bytes() for path in paths}
        return Prepared(selector.used_timings, packages, renderer.group_size, str(renderer.report()))

    def render(self, orders: Sequence[Order], upcoming: Sequence[Clip]) -> None:
        self._worker.render(orders, upcoming)

    def collect(self) -> Finished:
        """Waits for the next mp4. A library's error may not survive pickling, so only its text is sent."""
        finished = self._finished.get()
        return finished._replace(error=finished.error and WanSprintError(cause_of(finished.error)))
