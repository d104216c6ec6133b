"""Puts a block's graphs under the Executor node's schedule."""

import logging
from dataclasses import replace

from torch import fx

from ...wansprint.compile.ladder import Rung
from ...wansprint.graph.green import sm_count, why_no_partitions
from ...wansprint.graph.run.lanes import lanes_on
from ...wansprint.graph.run.plan import Plan, plan_json, sm_counts
from ...wansprint.graph.run.runner import Runner
from ...wansprint.graph.wan import SELF_ATTENTION, Unflattened, module_of, single_node
from ...wansprint.model.block import BlockProgram, OpenProgram
from ...wansprint.model.signature import BlockSignatures, Signature
from . import status
from .notes import Role
from .runtime import Runtime


def schedule_whole(runtime: Runtime, rung: Rung, graphs: BlockSignatures, program: BlockProgram) -> BlockProgram:
    if runtime.recipe.execution is None:
        return program
    first, last = (_module(runtime, rung, signature) for signature in (graphs.before, graphs.after))
    runners = _runners(runtime, rung, [first, single_node(SELF_ATTENTION, program.self_attention, 4), last])
    before, after = Unflattened(graphs.before, runners[0]), Unflattened(graphs.after, runners[2])
    return replace(program, before=before, self_attention=runners[1], after=after)


def schedule_open(runtime: Runtime, rung: Rung, graphs: BlockSignatures, program: OpenProgram) -> OpenProgram:
    if runtime.recipe.execution is None:
        return program
    signatures = graphs.before, graphs.middle, graphs.feed
    runners = _runners(runtime, rung, [_module(runtime, rung, signature) for signature in signatures])
    runtime.notes.say(Role.EXECUTOR, "Attention that runs on stock code is outside the schedule.", logging.WARNING)
    before, middle, feed = map(Unflattened, signatures, runners)
    return replace(program, before=before, middle=middle, feed=feed)


def _module(runtime: Runtime, rung: Rung, signature: Signature) -> fx.GraphModule:
    return module_of(signature, rung.graphs[signature] if rung.compiled else None, runtime.device)


def _runners(runtime: Runtime, rung: Rung, modules: list[fx.GraphModule]) -> list[Runner]:
    execution, node = runtime.recipe.execution, runtime.notes.node(Role.EXECUTOR)
    assert execution is not None
    with runtime.notes.failing_on(Role.EXECUTOR):
        runners, plan = execution.runners(modules, runtime.device)
        granted = _granted(runtime, plan)
    steps = [step for runner in runners for step in runner.steps]
    text = f"Runs {len(steps)} {'compiled parts' if rung.compiled else 'graph nodes'} a block"
    if plan:
        side_by_side = sum(len(stage) > 1 for stage in plan)
        status.say(node, f"{text}. Stages: {len(plan)}, {side_by_side} with several lanes.")
        status.record(node, "plans", plan_json(plan))
    else:
        streams = len({step.lane for step in steps})
        status.say(node, f"{text}, on {f'{streams} streams' if streams > 1 else 'one stream'}.")
    for line in granted:
        status.say(node, line)
    if rung.compiled and execution.mode != "raw":
        status.say(node, "Each compiled part needs the one before it, so none run side by side.")
    if execution.mode != "raw" and runtime.device.type != "cuda":
        status.say(node, f"On {runtime.device} the schedule runs in order.", logging.WARNING)
    elif execution.plan == "profile" and (reason := why_no_partitions(runtime.device)):
        status.say(node, f"The lanes share all SMs: {reason}.", logging.WARNING)
    return runners


def _granted(runtime: Runtime, plan: Plan) -> list[str]:
    """Makes the green contexts now, so that one that the driver refuses fails on the Executor node."""
    total = sm_count(runtime.device)
    splits = sorted({counts for stage in plan if total and (counts := sm_counts(stage, total))})
    both = ((counts, lanes_on(runtime.device).partition(counts).granted) for counts in splits)
    return ["SMs: asked for {}, granted {}.".format(*(" + ".join(map(str, each)) for each in pair)) for pair in both]
