"""What would make this machine faster, the largest gain first."""

from collections.abc import Iterator

import torch

from ..compile.toolchain import lack_for
from ..compile.triton_setup import Interpreter, setup_lacks, triton_lack
from ..errors import WanSprintError
from ..libraries import torchao
from .findings import why_unwritable


def machine_steps(device: torch.device) -> Iterator[str]:
    if device.type == "cpu":
        has_build = torch.version.cuda or torch.version.hip
        how = "Check its driver, and that no flag asks for the CPU" if has_build else "Install a build of torch for it"
        yield f"Use a GPU. {how}."
    try:
        torchao("quantization")
    except WanSprintError as error:
        yield f"For 8-bit products: {error}"
    if device.type == "cuda" and (lack := triton_lack(device)):
        for each in setup_lacks(Interpreter.this()) or [lack]:
            yield f"For compiled blocks and 8-bit attention: {each}"
    if cause := why_unwritable():
        yield f"To compile only once: the cache is {cause}. Set WANSPRINT_CACHE to another folder."


def small_steps(device: torch.device) -> Iterator[str]:
    if device.type == "cpu" and (lack := lack_for("aoti", device)):
        yield f"For compiled blocks: {lack}"
    if device.type == "cuda" and not triton_lack(device) and (lack := lack_for("aoti", device)):
        yield f"For AOTInductor, which starts sooner than torch.compile and runs about as fast: {lack}"
