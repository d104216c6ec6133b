"""Deals clips to the workers on a Ray cluster as each gets free, and replaces a worker that dies."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any

from ..engine.renderer import Setup
from ..kernels.select import selector
from ..util.errors import WanSprintError, cause_of
from ..util.libraries import required
from ..util.versions import __version__
from .cluster import Seat
from .ray_worker import Prepared, WorkerKind
from .worker import CLIPS_AHEAD, Finished, Order, largest_of

DIED_TWICE = "Its worker died twice on this clip. It may need more memory than that machine has."


class State(Enum):
    STARTING = auto()
    STARTED = auto()
    PREPARING = auto()
    FREE = auto()
    RENDERING = auto()


@dataclass(eq=False)
class RemoteWorker:
    """What is known of one worker."""

    seat: Seat
    actor: Any
    is_second_try: bool
    """Whether the worker before it on this seat died before it was prepared."""
    state: State = State.STARTING
    kind: WorkerKind = field(init=False)
    group_size: int = 1
    held: dict[int, Order] = field(default_factory=dict)
    """The orders that it has been given and has not delivered, by line."""


class Dispatcher:
    def __init__(
        self, setup: Setup, orders: Sequence[Order], deliver: Callable[[Finished], None], warn: Callable[[str], None]
    ) -> None:
        self.texts: dict[WorkerKind, str] = {}
        """What the first worker of each kind has chosen."""
        self._setup = setup
        self._deliver = deliver
        self._warn = warn
        self._ray = required("ray")
        self._queue = deque(orders)
        self._clips = orders[0].clip, largest_of(orders)
        self._members: list[RemoteWorker] = []
        self._calls: dict[Any, tuple[RemoteWorker, Callable[[RemoteWorker, Any], None]]] = {}
        """Each running call of an actor, with what handles its result."""
        self._timings: dict[str, Mapping[str, float]] = {**selector.used_timings}
        self._packages: dict[WorkerKind, dict[str, bytes]] = {}
        self._retried: set[int] = set()

    def run(self, seats: Sequence[Seat], timeout: float) -> None:
        """Renders every order. `timeout` is how long to wait while no worker has a place."""
        for seat in seats[: len(self._queue)]:
            self._start(seat, is_second_try=False)
        while self._queue or any(member.held for member in self._members):
            ended, _ = self._ray.wait(list(self._calls), timeout=timeout)
            if ended:
                self._handle(ended[0])
            elif all(member.state is State.STARTING for member in self._members):
                raise WanSprintError(
                    f"Ray has had no free card for {timeout:g} s. See `ray status`, or raise --timeout."
                )
            for member in self._members:
                self._advance(member)

    def _start(self, seat: Seat, is_second_try: bool) -> None:
        member = RemoteWorker(seat, seat.start(self._setup), is_second_try)
        self._members.append(member)
        self._calls[member.actor.kind.remote(__version__)] = member, self._on_started

    def _handle(self, call: Any) -> None:
        member, handler = self._calls.pop(call)
        try:
            result = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self._lose(member, getattr(error, "cause", None) or error)
        else:
            handler(member, result)

    def _advance(self, member: RemoteWorker) -> None:
        if member.state is State.STARTED and not self._awaits_first_of_kind(member):
            member.state = State.PREPARING
            shared = Prepared(self._timings, self._packages.get(member.kind, {}))
            self._calls[member.actor.prepare.remote(*self._clips, shared)] = member, self._on_prepared
        elif member.state is State.FREE:
            orders = self._take(member)
            if orders:
                member.state = State.RENDERING
                member.held |= {order.line: order for order in orders}
                upcoming = [order.clip for order in islice(self._queue, CLIPS_AHEAD)]
                self._calls[member.actor.render.remote(orders, upcoming)] = member, self._on_rendered

    def _awaits_first_of_kind(self, member: RemoteWorker) -> bool:
        """One worker of a kind times the kernels and compiles. The others then take its results."""
        preparing = (other.kind.card for other in self._members if other.state is State.PREPARING)
        return member.kind not in self._packages and member.kind.card in preparing

    def _take(self, member: RemoteWorker) -> list[Order]:
        """A clip that is tried again has a worker to itself, so that a second death shows which clip is the cause."""
        if not self._queue or self._retried & member.held.keys():
            return []
        if self._queue[0].line in self._retried:
            return [] if member.held else [self._queue.popleft()]
        count = min(member.group_size, math.ceil(len(self._queue) / len(self._members)))
        return [self._queue.popleft() for _ in range(count)]

    def _on_started(self, member: RemoteWorker, kind: WorkerKind) -> None:
        member.kind = kind
        member.state = State.STARTED

    def _on_prepared(self, member: RemoteWorker, prepared: Prepared) -> None:
        self._timings = {**prepared.timings, **self._timings}
        self._packages.setdefault(member.kind, dict(prepared.packages))
        self.texts.setdefault(member.kind, prepared.text)
        member.group_size = prepared.group_size
        member.state = State.FREE
        self._calls[member.actor.collect.remote()] = member, self._on_finished

    def _on_rendered(self, member: RemoteWorker, _: None) -> None:
        member.state = State.FREE

    def _on_finished(self, member: RemoteWorker, finished: Finished) -> None:
        self._calls[member.actor.collect.remote()] = member, self._on_finished
        del member.held[finished.line]
        self._deliver(finished)

    def _lose(self, member: RemoteWorker, error: BaseException) -> None:
        """Gives back a worker's clips, and starts another in its place unless that could not work either."""
        self._ray.kill(member.actor)
        self._members.remove(member)
        self._calls = {call: each for call, each in self._calls.items() if each[0] is not member}
        for line, order in reversed(member.held.items()):
            if line in self._retried:
                self._deliver(Finished(line, order.record, error=WanSprintError(DIED_TWICE)))
            else:
                self._retried.add(line)
                self._queue.appendleft(order)
        was_prepared = member.state in (State.FREE, State.RENDERING)
        if was_prepared or not (member.is_second_try or isinstance(error, WanSprintError)):
            self._warn(f"A worker has died, and another takes its place. {cause_of(error)}")
            self._start(member.seat, is_second_try=not was_prepared)
        elif self._members:
            self._warn(f"A worker cannot start, and the others go on. {cause_of(error)}")
        else:
            raise WanSprintError(f"No worker can start. {cause_of(error)}")
