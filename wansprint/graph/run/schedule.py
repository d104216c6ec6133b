"""The steps of a run: each node's lane, what that lane waits for, and which values can then be freed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from .flow import Flow
from .plan import Plan, sm_counts

STREAMS = 4


class LaneId(NamedTuple):
    counts: tuple[int, ...]
    """The partition that it is a part of. Empty for a plain stream."""
    number: int


CALLER = LaneId((), 0)
"""The stream that is current in the call."""


@dataclass(frozen=True)
class Step:
    node: fx.Node
    lane: LaneId
    waits: tuple[fx.Node, ...]
    """Nodes of other lanes that must have ended."""
    frees: tuple[fx.Node, ...]
    """Values that no later step reads."""


class _Slot(NamedTuple):
    node: fx.Node
    lane: LaneId
    stage: int = 0


def raw(flow: Flow) -> list[Step]:
    return _steps(flow, [_Slot(node, CALLER) for node in flow])


def streams(flow: Flow, most: int = STREAMS) -> list[Step]:
    """A node goes on from one that it needs, if that is the last of its lane. Else it takes the longest idle lane."""
    last: dict[LaneId, fx.Node | None] = {LaneId((), number): None for number in range(most)}
    behind: dict[fx.Node, set[fx.Node]] = {}
    slots = []
    for node, task in flow.items():
        needs = set().union(*(behind[source] for source in task.needs))
        behind[node] = needs if task.part is None else {node}
        if task.part is not None:
            lane = next((lane for lane in reversed(last) if last[lane] in needs), next(iter(last)))
            del last[lane]
            last[lane] = node
            slots.append(_Slot(node, lane))
    return _steps(flow, list(_with_idle_nodes(flow, slots)))


def staged(flow: Flow, plan: Plan, total_sms: int) -> list[Step]:
    """The plan has passed its checks. It may also hold the parts of other graphs."""
    nodes = defaultdict(list)
    for node, task in flow.items():
        nodes[task.part].append(node)
    slots = [
        _Slot(node, LaneId(sm_counts(stage, total_sms), index), number)
        for number, stage in enumerate(plan, 1)
        for index, lane in enumerate(stage)
        for name in lane.nodes
        for node in nodes[name]
    ]
    return _steps(flow, list(_with_idle_nodes(flow, slots)))


def _with_idle_nodes(flow: Flow, slots: Iterable[_Slot]) -> Iterator[_Slot]:
    """Each right behind the last node that it needs, and on its lane, where it makes no other lane wait."""
    after = defaultdict(list)
    unmet = {node: len(task.needs) for node, task in flow.items() if task.part is None}
    for node in unmet:
        for need in flow[node].needs:
            after[need].append(node)
    for slot in [*(_Slot(node, CALLER) for node, count in unmet.items() if not count), *slots]:
        ready = [slot.node]
        for node in ready:
            yield slot._replace(node=node)
            for idle in after[node]:
                unmet[idle] -= 1
                ready += [idle] * (not unmet[idle])


def _steps(flow: Flow, slots: Sequence[_Slot]) -> list[Step]:
    places = {slot.node: place for place, slot in enumerate(slots)}
    frees = _frees(slots, places)
    # For each lane, the last step of every lane that it is known to be behind.
    clocks: dict[LaneId, dict[LaneId, int]] = defaultdict(dict)
    seen: list[dict[LaneId, int]] = []
    ends: dict[LaneId, int] = {}
    earlier_stages: list[int] = []
    steps = []
    for place, (node, lane, stage) in enumerate(slots):
        if place and stage != slots[place - 1].stage:
            earlier_stages = list(ends.values())
        clock, waits = clocks[lane], []
        for need in sorted({*earlier_stages, *(places[need] for need in flow[node].needs)}, reverse=True):
            if clock.get(slots[need].lane, -1) < need:
                waits.append(slots[need].node)
                clock.update({other: max(at, clock.get(other, -1)) for other, at in seen[need].items()})
        clock[lane] = ends[lane] = place
        seen.append(dict(clock))
        steps.append(Step(node, lane, tuple(waits), tuple(frees[place])))
    return steps


def _frees(slots: Sequence[_Slot], places: dict[fx.Node, int]) -> dict[int, list[fx.Node]]:
    """What comes into a stage of several lanes is freed at its end. Sooner, one lane would wait for another."""
    ends = {slot.stage: place for place, slot in enumerate(slots)}
    lanes = defaultdict(set)
    for slot in slots:
        lanes[slot.stage].add(slot.lane)
    frees = defaultdict(list)
    for place, (node, _, stage) in enumerate(slots):
        if all(user.op != "output" for user in node.users):
            last = max((places[user] for user in node.users), default=place)
            shared = slots[last].stage != stage and len(lanes[slots[last].stage]) > 1
            frees[ends[slots[last].stage] if shared else last].append(node)
    return frees
