"""Routes that make the server plan as on a PC with little memory, and that tell what it has then read."""

import sys
import time
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import comfy.model_management
from aiohttp import web
from server import PromptServer

from .attention import of_pack


class SmallPc:
    """Gives the job these sizes. The pages are really read and evicted, and each read of an absent one is counted."""

    def __init__(self) -> None:
        self.patches = ExitStack()
        self.in_ram: set[Any] = set()
        self.read_bytes = 0

    def become(self, vram: float, ram: float, seconds_a_read: float = 0) -> None:
        job = next(module for path, module in list(sys.modules.items()) if path.endswith(".nodes.host.job"))
        pages = of_pack("util.pages").Pages
        read = pages.read
        evict = pages.evict

        def counted_read(each: Any) -> None:
            if each not in self.in_ram:
                self.in_ram.add(each)
                self.read_bytes += each.size
                time.sleep(seconds_a_read)
            read(each)

        def counted_evict(each: Any) -> None:
            self.in_ram.discard(each)
            evict(each)

        self.in_ram.clear()
        self.read_bytes = 0
        sizes: Any = {"ram_for_files": lambda: ram, "_vram_for_weights": lambda *_: vram, "HYSTERESIS": 0}
        self.patches.enter_context(patch.multiple(job, CARDS=("cuda", "cpu"), **sizes))
        self.patches.enter_context(patch.object(of_pack("weights.job_plan"), "READ_AHEAD", ram / 10))
        self.patches.enter_context(patch.multiple(pages, read=counted_read, evict=counted_evict))

    def state(self) -> dict[str, Any]:
        """Returns the bytes that were read since the last call, and those that are in RAM and on the card now."""
        while of_pack("weights.page_cache").page_cache._running:  # It reads ahead for the next video.
            time.sleep(0.01)
        read_bytes = self.read_bytes
        self.read_bytes = 0
        ours = [model for model in comfy.model_management.loaded_models() if hasattr(model, "store")]
        loaded = sorted(model.loaded_size() for model in ours)
        return {"read": read_bytes, "in_ram": sum(each.size for each in list(self.in_ram)), "loaded": loaded}


def add_pc_routes() -> None:
    pc = SmallPc()

    async def become(request: web.Request) -> web.Response:
        """An empty object ends it."""
        pc.patches.close()
        sizes = await request.json()
        if sizes:
            pc.become(**sizes)
        return web.Response()

    async def state(_: web.Request) -> web.Response:
        return web.json_response(pc.state())

    PromptServer.instance.routes.post("/harness/pc")(become)
    PromptServer.instance.routes.get("/harness/pc")(state)
