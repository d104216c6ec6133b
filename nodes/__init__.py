"""Registers the nodes, hooks and routes. A node is a schema and a few lines that call the host layer."""

from comfy_api.latest import ComfyExtension, io

from ..wansprint.util.libraries import features
from .files import LoadDiffusersNode, SaveNode
from .host import hooks, loading, speed_up, stock_prompt
from .host.prompt import output_types
from .host.ui import routes
from .lora import FuseLightx2vNode, FuseLoraNode
from .optimize import (
    AttentionNode,
    CompileNode,
    ForecastNode,
    OptimizeNode,
    QuantizeNode,
    QuantizeTextEncoderNode,
    VaeNode,
    XformersNode,
)
from .tools import CompareNode, DoctorNode, ExecutorNode, ProfileNode, StepTimerNode


class WanSprint(ComfyExtension):
    async def on_load(self) -> None:
        hooks.install()
        with features.using("Compare with stock"):
            routes.serve(stock_prompt.ROUTE, stock_prompt.comparison)
        with features.using("Speed up this workflow"):
            routes.serve(speed_up.ROUTE, lambda prompt: speed_up.plan(prompt, output_types, loading.is_wan_file))

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            OptimizeNode,
            VaeNode,
            FuseLoraNode,
            FuseLightx2vNode,
            QuantizeNode,
            CompileNode,
            AttentionNode,
            ForecastNode,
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
