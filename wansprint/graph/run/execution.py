"""From a mode and a choice of plan to runners."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from ...engine.reporter import Reporter, Topic
from ...engine.runner import BlockRunner
from ...util.codes import Code
from ...util.errors import WanSprintError
from ..green import sm_count, why_no_partitions
from ..profile.results import read_profile
from ..program import graph_module
from ..wan import SELF_ATTENTION, Unflattened, module_of, single_node
from . import schedule
from .flow import Parts, flow_of, parts_of
from .lanes import lanes_on
from .pairing import Cost, costs_of, paired
from .plan import MOST_SMS, Plan, all_in_one, check_nodes, check_sms, one_a_stage, plan_json, read_plan, sm_counts
from .runner import Runner

MODES = ("raw", "streams", "staged")
PLANS = {
    "one_a_stage": "one node a stage",
    "all_in_one": "all in one stage",
    "json": "your plan",
    "profile": "paired by the profile",
}


@dataclass(frozen=True)
class Execution:
    mode: str
    plan: str = "one_a_stage"
    stages: Plan = ()
    costs: tuple[Cost, ...] = ()

    @staticmethod
    def of(mode: str, plan: str = "auto", plan_json: str = "", profile: str = "") -> "Execution":
        """`auto` takes the JSON plan if there is one, else the profile, else one node a stage."""
        for name, value, choices in (("mode", mode, MODES), ("plan", plan, ("auto", *PLANS))):
            if value not in choices:
                raise WanSprintError(f"{name} is one of {', '.join(choices)}, not {value!r}.")
        if mode != "staged":
            return Execution(mode)
        if plan == "auto":
            plan = "json" if plan_json.strip() else "profile" if profile.strip() else "one_a_stage"
        if plan == "json":
            return Execution(mode, plan, stages=read_plan(plan_json))
        return Execution(mode, plan, costs=costs_of(read_profile(profile)) if plan == "profile" else ())

    def check_device(self, device: torch.device) -> None:
        total = sm_count(device)
        check_sms(self.stages, total)
        if total and any(sm_counts(stage, total) for stage in self.stages) and (reason := why_no_partitions(device)):
            raise WanSprintError(f"The plan's SM counts need green contexts: {reason}. Or leave out every sms.")

    def plan_for(self, parts: Parts, device: torch.device) -> Plan:
        self.check_device(device)
        if self.plan == "json":
            check_nodes(self.stages, parts)
            return self.stages
        if self.plan == "profile":
            return paired(parts, self.costs, None if why_no_partitions(device) else sm_count(device))
        return all_in_one(parts) if self.plan == "all_in_one" else one_a_stage(parts)

    def runners(self, modules: Sequence[fx.GraphModule], device: torch.device) -> tuple[list[Runner], Plan]:
        """For graphs that are called one after another, and that share a plan. Only `staged` has one."""
        flows = [flow_of(module) for module in modules]
        plan: Plan = ()
        if self.mode == "staged":
            plan = self.plan_for(parts_of(flows), device)
            steps = [schedule.staged(flow, plan, sm_count(device) or MOST_SMS) for flow in flows]
        else:
            steps = [schedule.raw(flow) if self.mode == "raw" else schedule.streams(flow) for flow in flows]
        return [Runner(module, found, device) for module, found in zip(modules, steps, strict=True)], plan

    def schedule(self, runner: BlockRunner) -> BlockRunner:
        """Puts a Wan block's graphs under this schedule, and reports it."""
        device, compiled = runner.attention_spec.device, runner.memory.compiled
        is_split = "after" not in runner.graphs
        specs = [spec for spec in runner.specs.needed(is_split) if spec is not runner.specs.matmul]
        modules = [module_of(spec, runner.graphs[spec.name] if compiled else None, device) for spec in specs]
        if is_split:
            text = "Attention that runs on stock code is outside the schedule."
            runner.reporter.warn(Topic.EXECUTOR, Code.SCHEDULE_LIMITED, text)
        else:
            modules.insert(1, single_node(SELF_ATTENTION, runner.self_attention, 5))
        with runner.reporter.failing_on(Topic.EXECUTOR):
            runners, plan = self.runners(modules, device)
            self._report(runner.reporter, runners, plan, device, compiled)
        attention = runner.self_attention if is_split else runners.pop(1)
        graphs = {spec.name: Unflattened(spec, each) for spec, each in zip(specs, runners, strict=True)}
        return replace(runner, graphs={**runner.graphs, **graphs}, self_attention=attention)

    def runner(self, graph: Any, device: torch.device) -> Runner:
        """For a GraphModule or an exported program."""
        return self.runners([graph_module(graph)], device)[0][0]

    def _report(
        self, reporter: Reporter, runners: Sequence[Runner], plan: Plan, device: torch.device, compiled: bool
    ) -> None:
        say = partial(reporter.say, Topic.EXECUTOR)
        steps = [step for runner in runners for step in runner.steps]
        text = f"Runs {len(steps)} {'compiled parts' if compiled else 'graph nodes'} a block"
        if plan:
            say(f"{text}. Stages: {len(plan)}, {sum(len(stage) > 1 for stage in plan)} with several lanes.")
            reporter.record(Topic.EXECUTOR, "plans", plan_json(plan))
        else:
            streams = len({step.lane for step in steps})
            say(f"{text}, on {f'{streams} streams' if streams > 1 else 'one stream'}.")
        # The green contexts are made now, so that one that the driver refuses is the Executor's error.
        total = sm_count(device)
        for asked in sorted({counts for stage in plan if total and (counts := sm_counts(stage, total))}):
            granted = lanes_on(device).partition(asked).granted
            say(f"SMs: asked for {' + '.join(map(str, asked))}, granted {' + '.join(map(str, granted))}.")
        if compiled and self.mode != "raw":
            say("Each compiled part needs the one before it, so none run side by side.")
        if self.mode != "raw" and device.type != "cuda":
            say(f"On {device} the schedule runs in order.", Code.SCHEDULE_LIMITED)
        elif self.plan == "profile" and (reason := why_no_partitions(device)):
            say(f"The lanes share all SMs: {reason}.", Code.SCHEDULE_LIMITED)
