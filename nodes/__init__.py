"""Registers the nodes. Each is a schema and a few lines that call the host layer."""

from comfy_api.latest import ComfyExtension, io

from ..wansprint.util.libraries import features
from .files import LoadDiffusersNode, SaveNode
from .host import early_compile, speed_up, stock_prompt
from .host.compat import unknown_nodes
from .host.model import keeping
from .host.ui import routes, status, templates
from .lora import FuseLightx2vNode, FuseLoraNode
from .optimize import (
    AttentionNode,
    CompileNode,
    OptimizeNode,
    QuantizeNode,
    QuantizeTextEncoderNode,
    VaeNode,
    XformersNode,
)
from .tools import CompareNode, DoctorNode, ExecutorNode, ProfileNode, StepTimerNode


class WanSprint(ComfyExtension):
    async def on_load(self) -> None:
        with features.using("Logging any file's name"):
            status.escape_what_the_log_cannot_encode()
        with features.using("Our nodes' text in /history"):
            from .host.ui.history import keep_history  # it imports ComfyUI's private modules

            keep_history()
        with features.using(early_compile.FEATURE):
            early_compile.run_compiling_nodes_first()
        with features.using(keeping.FEATURE):
            keeping.keep_models()
        with features.using(unknown_nodes.FEATURE):
            unknown_nodes.unknown_nodes.watch()
        with features.using("Listing the examples among the templates"):
            templates.serve_examples()
        with features.using("Compare with stock"):
            routes.serve(stock_prompt.ROUTE, stock_prompt.comparison)
        with features.using("Speed up this workflow"):
            routes.serve(speed_up.ROUTE, speed_up.plan)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            OptimizeNode,
            VaeNode,
            FuseLoraNode,
            FuseLightx2vNode,
            QuantizeNode,
            CompileNode,
            AttentionNode,
            XformersNode,
            QuantizeTextEncoderNode,
            SaveNode,
            LoadDiffusersNode,
            ProfileNode,
            ExecutorNode,
            DoctorNode,
            CompareNode,
            StepTimerNode,
        ]
