"""Registers the pack with ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .attention import Attention
from .compare import Compare, StepTimer
from .compile import Compile
from .doctor import Doctor
from .executor import Executor
from .fuse_lightx2v import FuseLightx2v
from .fuse_lora import FuseLora
from .host import history, stock_comparison, templates
from .load_diffusers import LoadDiffusers
from .profile import Profile
from .quantize import Quantize
from .quantize_text_encoder import QuantizeTextEncoder
from .save import Save
from .xformers import Xformers


class WanSprint(ComfyExtension):
    async def on_load(self) -> None:
        history.keep_history()
        templates.serve_examples()
        stock_comparison.serve_route()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            FuseLora,
            FuseLightx2v,
            Quantize,
            Compile,
            Attention,
            Xformers,
            QuantizeTextEncoder,
            Save,
            LoadDiffusers,
            Profile,
            Executor,
            Doctor,
            Compare,
            StepTimer,
        ]
