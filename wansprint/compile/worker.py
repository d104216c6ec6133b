"""The child process: exports one graph, compiles it, and checks the package against the eager graph."""

import os
import sys
import traceback
from pathlib import Path

import torch
from torch import Tensor

from ..attention.exact import preferring
from ..errors import WanSprintError, first_line
from ..model.export import EXPORT_SIZES, Flat, export, shape_at
from ..model.signature import Input
from ..numerics import relative_error
from ..quantize.fp8 import FP8
from ..quantize.int8 import token_rotation
from .children import ERROR_FILE, JOB_FILE, PACKAGE_FILE, STAGE_FILE
from .job import Job
from .torch_private import BUILDERS, OPENERS, prepare_inductor, tuned_reductions

CHECK_SIZES = {
    "batch": 1,
    "frames": 2,
    "height": 6,
    "width": 4,
    "tokens": 77,
    "timesteps": 2,
    "prompt": 33,
    "image": 19,
}
# FP8 turns last-bit differences into a few percent. A wrong kernel is off by far more.
TOLERANCE = 0.1


def main(folder: Path) -> None:
    try:
        build(Job.from_json((folder / JOB_FILE).read_text(encoding="utf-8")), folder)
    except Exception as error:
        traceback.print_exc()
        (folder / ERROR_FILE).write_text(_cause(error), encoding="utf-8")
    sys.stderr.flush()
    os._exit(0)  # a normal exit spends seconds on tearing torch down


@torch.no_grad()
def build(job: Job, folder: Path) -> None:
    if job.device.type == "cuda":
        torch.cuda.set_device(job.device)
    options = {**prepare_inductor(job.device), **dict(job.options)}
    module, package = Flat(job.signature), folder / f"{PACKAGE_FILE}{job.suffix}"
    with preferring(job.kernels), tuned_reductions(job.device):
        (folder / STAGE_FILE).write_text("exporting")
        program = export(job.signature, _examples(job, EXPORT_SIZES))
        (folder / STAGE_FILE).write_text("compiling")
        BUILDERS[job.backend](job, program, options, package)
        (folder / STAGE_FILE).write_text("checking")
        inputs = _examples(job, CHECK_SIZES)
        for expected, actual in zip(module(*inputs), OPENERS[job.backend](job, package)(inputs), strict=True):
            if actual.shape != expected.shape or not relative_error(actual, expected) < TOLERANCE:
                raise WanSprintError("the compiled code gives other numbers than the eager code")
    (folder / STAGE_FILE).write_text("done")


def _examples(job: Job, sizes: dict[str, int]) -> list[Tensor]:
    torch.manual_seed(0)
    return [_example(wanted, sizes, job.device) for wanted in job.signature.inputs]


def _example(wanted: Input, sizes: dict[str, int], device: torch.device) -> Tensor:
    """Random values that keep every activation near 1."""
    shape = shape_at(wanted, sizes)
    if wanted.name == "rotation":
        return token_rotation(device, wanted.dtype)
    if wanted.dtype == torch.int32:
        return torch.randint(sizes["timesteps"], shape, dtype=wanted.dtype, device=device)
    values = torch.randn(shape, device=device)
    if wanted.name.endswith(".scale"):
        values = 0.01 + 0.005 * values.abs()
    elif wanted.dtype == torch.int8:
        values = (values * 12).round()
    elif wanted.name.endswith(".weight") and len(shape) == 2 and wanted.dtype != FP8:
        values /= shape[1] ** 0.5
    return values.to(wanted.dtype)


def _cause(error: Exception) -> str:
    """From a C++ compiler's page of output, the line that matters."""
    compiler_errors = (line.strip()[-300:] for line in str(error).splitlines() if " error: " in line)
    return next(compiler_errors, first_line(error))
