"""A node that sets one of torch's global switches and leaves it so, as other node packs do."""

import gc
from collections.abc import Callable

import torch
from comfy_api.latest import io
from torch.backends import cuda, cudnn

from .attention import of_pack

Switch = Callable[[bool], object]
"""Sets the switch, or puts it back."""


def attribute(owner: object, name: str, value: object) -> Switch:
    usual = getattr(owner, name)
    return lambda on: setattr(owner, name, value if on else usual)


def setter(function: Callable[..., object], value: object, usual: object) -> Switch:
    return lambda on: function(value if on else usual)


def autocast(on: bool) -> None:
    device_type = "cuda" if torch.cuda.is_initialized() else "cpu"
    torch.set_autocast_enabled(device_type, on)
    torch.set_autocast_dtype(device_type, torch.bfloat16 if on or device_type == "cpu" else torch.float16)


SWITCHES: dict[str, Switch] = {
    "fp16 accumulation": attribute(cuda.matmul, "allow_fp16_accumulation", True),
    "whole fp16 sums": attribute(cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    "TF32": attribute(cuda.matmul, "allow_tf32", True),
    "medium precision": setter(torch.set_float32_matmul_precision, "medium", "highest"),
    "cuDNN's benchmark": attribute(cudnn, "benchmark", True),
    "no cuDNN": attribute(cudnn, "enabled", False),
    "no cuDNN attention": setter(cuda.enable_cudnn_sdp, False, True),
    "no flash attention": setter(cuda.enable_flash_sdp, False, True),
    "deterministic": lambda on: torch.use_deterministic_algorithms(on, warn_only=True),
    "strictly deterministic": torch.use_deterministic_algorithms,
    "autocast": autocast,
    "default dtype": setter(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": setter(torch.set_default_device, "cuda", None),
}


class SetSwitch(io.ComfyNode):
    """Sets a global switch. With `probe`, the kernels are probed again, as if the server had started with it."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Combo.Input("switch", options=list(SWITCHES)), io.Boolean.Input("on"), io.Boolean.Input("probe")]
        return io.Schema(node_id="HarnessSetSwitch", inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, switch: str, on: bool, probe: bool) -> io.NodeOutput:
        SWITCHES[switch](on)
        if probe:
            of_pack("kernels.select").selector._probes.clear()
        return io.NodeOutput()


class GarbageThreshold(io.ComfyNode):
    """Gives the threshold of the garbage collector's oldest generation. `run` keeps the cache from answering."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessGarbageThreshold", inputs=[io.Int.Input("run")], is_output_node=True)

    @classmethod
    def execute(cls, run: int) -> io.NodeOutput:
        return io.NodeOutput(ui={"threshold": [gc.get_threshold()[2]]})
