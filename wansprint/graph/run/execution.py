"""From a mode and a choice of plan to runners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...errors import WanSprintError
from ..green import sm_count, why_no_partitions
from ..profile.results import read_profile
from ..program import graph_module
from . import schedule
from .flow import Parts, flow_of, parts_of
from .pairing import Cost, costs_of, paired
from .plan import MOST_SMS, Plan, all_in_one, check_nodes, check_sms, one_a_stage, read_plan, sm_counts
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

    def runner(self, graph: Any, device: torch.device) -> Runner:
        """For a GraphModule or an exported program."""
        return self.runners([graph_module(graph)], device)[0][0]
