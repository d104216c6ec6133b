"""What the nodes share."""

from comfy_api.latest import io

from .host import loading
from .host.prompt import current_node

CATEGORY = "WanSprint"


class RecipeNode(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **inputs: object) -> str:
        """A MODEL remembers the id of the node that made it, and a LoRA may change under its name."""
        loras = [loading.lora_stamp(value) for name, value in inputs.items() if name.startswith("lora_")]
        return repr((current_node(), loras))


def lora_input(name: str, tooltip: str) -> io.Combo.Input:
    return io.Combo.Input(name, options=loading.lora_names(), tooltip=tooltip)


def strength_input(name: str, default: float, tooltip: str) -> io.Float.Input:
    return io.Float.Input(name, default=default, min=-100.0, max=100.0, step=0.01, tooltip=tooltip)
