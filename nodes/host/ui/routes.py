"""The routes of the canvas's commands. Each takes a prompt and queues nothing."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web
from server import PromptServer

from ....wansprint.util.errors import WanSprintError


def serve(route: str, answer: Callable[[Any], dict[str, Any]]) -> None:
    async def handle(request: web.Request) -> web.Response:
        try:
            body = await request.json()
        except ValueError as error:
            return web.json_response({"error": f"The request is not JSON: {error}."}, status=400)
        try:
            prompt = body.get("prompt") if isinstance(body, dict) else None
            return web.json_response(await asyncio.to_thread(answer, prompt))  # it reads files
        except WanSprintError as error:
            return web.json_response({"error": str(error)}, status=400)

    PromptServer.instance.routes.post(route)(handle)
