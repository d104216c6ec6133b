"""What would make this machine faster, the largest gain first."""

from collections.abc import Iterator

import torch

from ..compile.toolchain import Interpreter, missing_for_triton, missing_tool, missing_triton
from ..util.cache import why_unwritable
from ..util.errors import WanSprintError
from ..util.libraries import torchao
from ..util.versions import check_torch


def machine_steps(device: torch.device) -> Iterator[str]:
    try:
        check_torch()
    except WanSprintError as error:
        yield str(error)
    if device.type == "cpu":
        has_build = torch.version.cuda or torch.version.hip
        how = "Check its driver, and that no flag asks for the CPU" if has_build else "Install a build of torch for it"
        yield f"Use a GPU. {how}."
    if device.type == "cuda" and (missing := missing_triton(device)):
        for each in missing_for_triton(Interpreter.this()) or [missing]:
            yield f"For compiled blocks and 8-bit attention: {each}"
    if cause := why_unwritable():
        yield f"To compile only once: the cache is {cause}. Set WANSPRINT_CACHE to another folder."


def small_steps(device: torch.device) -> Iterator[str]:
    if device.type == "cpu" and (missing := missing_tool("aoti", device)):
        yield f"For compiled blocks: {missing}"
    if device.type == "cuda" and not missing_triton(device) and (missing := missing_tool("aoti", device)):
        yield f"For AOTInductor, which starts sooner than torch.compile and runs about as fast: {missing}"
    try:
        torchao("quantization")
    except WanSprintError as error:
        yield f"For FP8 weights and a quantized text encoder: {error}"
