"""Carries out a schedule, on a GPU's streams or in order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..node import bind, map_nested, memory_of, run_node, tensors_in
from .lanes import Lanes, lanes_on
from .schedule import CALLER, LaneId, Step


class Runner:
    """Called like the graph. To the caller, all its work is on the current stream."""

    def __init__(self, module: fx.GraphModule, steps: Sequence[Step], device: torch.device) -> None:
        self.module, self.steps = module, steps
        self.output = module.graph.output_node()
        self.lane_of = {step.node: step.lane for step in steps}
        self.awaited = {node for step in steps for node in step.waits}
        side_by_side = device.type == "cuda" and set(self.lane_of.values()) - {CALLER}
        self.lanes = lanes_on(device) if side_by_side else None

    def __call__(self, *arguments: Any) -> Any:
        values = bind(self.module.graph, *arguments)
        result = self._in_order(values) if self.lanes is None else _OnStreams(self, self.lanes, values).run()
        return self.module.graph.process_outputs(result)

    def release(self) -> None:
        """Gives back the device's side streams and green contexts. Another call makes them again."""
        if self.lanes is not None:
            self.lanes.release()

    def _in_order(self, values: dict[fx.Node, Any]) -> Any:
        for step in self.steps:
            values[step.node] = run_node(self.module, step.node, values.__getitem__)
            for node in step.frees:
                del values[node]
        return run_node(self.module, self.output, values.__getitem__)


class _OnStreams:
    """One call.

    Memory is freed on its home, the stream that made it. Once that stream gets there, it may be used again, and under
    cudaMallocAsync by any stream. So before a value is freed, its home waits for the readers on other streams.
    `record_stream` would instead hold the memory for as long as the host is ahead of the GPU, and would name the stream
    after its green context is gone.
    """

    def __init__(self, runner: Runner, lanes: Lanes, values: dict[fx.Node, Any]) -> None:
        lanes.runs.add(self)
        self.runner, self.values = runner, values
        self.streams = {lane: lanes.stream(lane) for lane in {CALLER, *runner.lane_of.values()}}
        self.caller = self.current = self.streams[CALLER]
        self.others = [stream for lane, stream in self.streams.items() if lane != CALLER]
        self.homes: dict[int, LaneId] = {}
        self.ended: dict[fx.Node, torch.cuda.Event] = {}

    def run(self) -> Any:
        with torch.cuda.stream(self.caller):
            self._fork()
            try:
                for step in self.runner.steps:
                    self._step(step)
                self._join()
                result = run_node(self.runner.module, self.runner.output, self.values.__getitem__)
                return map_nested(result, self._handed_over)
            except BaseException:
                self._join()
                raise
            finally:
                self._fork()  # what is left is freed at home, where the copies and all other readers must have ended

    def _fork(self) -> None:
        for stream in self.others:
            stream.wait_stream(self.caller)

    def _join(self) -> None:
        torch.cuda.set_stream(self.caller)
        for stream in self.others:
            self.caller.wait_stream(stream)

    def _step(self, step: Step) -> None:
        node, stream, values = step.node, self.streams[step.lane], self.values
        for need in step.waits:
            stream.wait_event(self.ended[need])
        if stream is not self.current:
            torch.cuda.set_stream(stream)
            self.current = stream
        values[node] = run_node(self.runner.module, node, values.__getitem__)
        if node in self.runner.awaited:
            self.ended[node] = stream.record_event()
        read = {memory_of(tensor) for source in node.all_input_nodes for tensor in tensors_in(values[source])}
        for made in {memory_of(tensor) for tensor in tensors_in(values[node])} - read:
            self.homes[made] = CALLER if node.op == "get_attr" else step.lane
        for dead in step.frees:
            self._free(dead)

    def _free(self, node: fx.Node) -> None:
        readers = {self.runner.lane_of[user] for user in node.users}
        for tensor in tensors_in(self.values[node]):
            if (home := self.homes.get(memory_of(tensor))) is not None:
                for lane in readers - {home}:
                    self.streams[home].wait_stream(self.streams[lane])
        del self.values[node]

    def _handed_over(self, value: Any) -> Any:
        """A result outlives the lanes, so it moves into the caller's memory."""
        foreign = isinstance(value, Tensor) and self.homes.get(memory_of(value), CALLER) != CALLER
        return value.clone() if foreign and value.is_cuda else value
