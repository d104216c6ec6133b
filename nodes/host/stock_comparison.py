"""The server's part of Compare with stock: the route that writes its prompt, and each side's time when that has run."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from comfy_execution.progress import get_progress_state
from server import PromptServer

from ...wansprint.errors import WanSprintError
from .status import Report
from .stock_prompt import SIDES, STOCK, WANSPRINT, comparison

ROUTE = "/wansprint/compare_with_stock"


def serve_route() -> None:
    PromptServer.instance.routes.post(ROUTE)(_answer)


async def _answer(request: web.Request) -> web.Response:
    try:
        body = await request.json()
    except ValueError as error:
        return web.json_response({"error": f"The request is not JSON: {error}."}, status=400)
    try:
        prompt = body.get("prompt") if isinstance(body, dict) else None
        return web.json_response(await asyncio.to_thread(comparison, prompt))  # it reads the LoRAs
    except WanSprintError as error:
        return web.json_response({"error": str(error)}, status=400)


def speed(reports: Mapping[str, Report], seconds: Mapping[str, float]) -> dict[str, Any]:
    """`seconds` are by node. It is empty unless both sides have sampled."""
    timed = [run for report in reports.values() for run in report.get("samplers", ())]
    samplers = {side: [run for run in timed if run.get("side") == side] for side in SIDES}
    if not all(samplers.values()):
        return {}
    sides = {side: _side(runs, seconds) for side, runs in samplers.items()}
    ratio = sides[STOCK]["sampling_s"] / sides[WANSPRINT]["sampling_s"]
    text = f"Sampling is {ratio:.2f} times as fast as stock" + ", so it is slower" * (round(ratio, 2) < 1) + "."
    if any(len(run["steps_s"]) == 1 for runs in samplers.values() for run in runs):
        text += " A sampler has only one step, which may include warming up: compare again for a better figure."
    return {**sides, "times_as_fast": ratio, "text": text}


def _side(runs: list[dict[str, Any]], seconds: Mapping[str, float]) -> dict[str, float]:
    """A sampler's first step counts as no longer than its second: stock loads its weights during it."""
    sampling = sum(min(run["steps_s"][:2]) + sum(run["steps_s"][1:]) for run in runs)
    nodes = {get_progress_state().dynprompt.get_real_node_id(run["node"]) for run in runs}
    return {"sampling_s": sampling, "one_off_s": max(0.0, sum(seconds.get(node, 0) for node in nodes) - sampling)}
