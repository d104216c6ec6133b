"""Puts `examples_workflows` in the template browser, which does not look for a folder of that name."""

import json
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from server import PromptServer

EXAMPLES = Path(__file__).parents[3] / "examples_workflows"
# Not resolved: ComfyUI knows a linked pack by the link's name.
PACK = EXAMPLES.parent.name


def serve_examples() -> None:
    PromptServer.instance.app.middlewares.append(_list_and_serve)


@web.middleware
async def _list_and_serve(request: web.Request, handler: Handler) -> web.StreamResponse:
    path = request.path.removeprefix("/api")
    if path == "/workflow_templates":
        response = await handler(request)
        if not isinstance(response, web.Response) or response.status != 200 or response.text is None:
            return response
        examples = sorted(file.stem for file in EXAMPLES.glob("*.json"))
        return web.json_response({**json.loads(response.text), PACK: examples})
    if path.startswith(prefix := f"/workflow_templates/{PACK}/"):
        files = {file.name: file for file in EXAMPLES.iterdir() if file.is_file()}
        if file := files.get(path.removeprefix(prefix)):
            return web.FileResponse(file)
    return await handler(request)
