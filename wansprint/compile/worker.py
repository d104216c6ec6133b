"""Runs in a child process, where it exports one graph, compiles it, and checks the package's numbers and memory."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.sdpa import SDPA_KERNELS
from ..util.errors import WanSprintError, encodable, first_line
from ..util.libraries import features
from .children import ERROR_FILE, JOB_FILE, PACKAGE_FILE, PARENTS_TRITON_CACHE, POLL_SECONDS, STAGE_FILE, WARNINGS_FILE
from .spec import GraphSpec, Job, JobUnpickler
from .toolchain import compiler_error
from .torch_private import BUILDERS, OPENERS, FlatCall, load_compiler, prepare_inductor, tuned_reductions

# A package's error may be this multiple of the eager graph's error, overall and in the worst row. The two graphs round
# at different places, and a single row is a small sample.
MARGINS = (1.25, 2.0)
# In fp32 the eager graph is the reference and has no error, so this allows for another order of summation.
FP32_ERROR = 2e-5
# A package leaks if each of this many calls leaves more memory than it found.
REPEATED_CALLS = 3


def main(folder: Path, device_name: str) -> None:
    try:
        device = torch.device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        defaults = prepare_inductor(device)
        load_compiler(device)
        while not (folder / JOB_FILE).exists():
            time.sleep(POLL_SECONDS)
        with (folder / JOB_FILE).open("rb") as file:
            build_package(JobUnpickler(file).load(), defaults, folder)
    except Exception as error:
        traceback.print_exc()
        (folder / ERROR_FILE).write_text(encodable(compiler_error(str(error)) or first_line(error)), encoding="utf-8")
    sys.stderr.flush()
    os._exit(0)  # A normal exit would spend seconds on tearing torch down.


@torch.no_grad()
def build_package(job: Job, defaults: dict[str, object], folder: Path) -> None:
    options = {**defaults, **dict(job.options)}
    package = folder / f"{PACKAGE_FILE}{job.suffix}"
    # These flags hold for the whole process, which here does nothing else.
    order = [*(SDPA_KERNELS[name].backend for name in job.kernels), SDPBackend.MATH]
    with sdpa_kernel(order, set_priority=True) if job.kernels else nullcontext(), tuned_reductions(job.device):
        (folder / STAGE_FILE).write_text("exporting")
        program = job.spec.export(_examples(job.spec, job.spec.export_sizes, job.device))
        (folder / STAGE_FILE).write_text("compiling")
        BUILDERS[job.backend](job, program, options, package)
        del program
        (folder / STAGE_FILE).write_text("checking")
        run = OPENERS[job.backend](job, package)
        _load_own_kernels(job)
        check_numbers(job.spec, run, job.device)
        check_memory(job.spec, run, job.device)
    (folder / WARNINGS_FILE).write_text("\n".join(features.lost.values()), encoding="utf-8")
    (folder / STAGE_FILE).write_text("done")


def _load_own_kernels(job: Job) -> None:
    """Runs the eager graph on the parent's Triton cache, so that the two do not build the same kernels twice."""
    if job.device.type != "cuda":
        return
    with patch.dict(os.environ, TRITON_CACHE_DIR=os.environ[PARENTS_TRITON_CACHE]):
        if not os.environ["TRITON_CACHE_DIR"]:
            del os.environ["TRITON_CACHE_DIR"]
        for turn in range(2):
            job.spec.call_flat(job.spec.eager, *_checked_examples(job.spec, turn, job.device))


def check_numbers(spec: GraphSpec, run: FlatCall, device: torch.device) -> None:
    """Raises unless the package is about as accurate as the eager graph, at two sizes that it was not exported with."""
    for turn in range(2):
        inputs = _checked_examples(spec, turn, device)
        references = spec.call_flat(partial(spec.reference, spec), *inputs)
        eager_outputs = spec.call_flat(spec.eager, *inputs)
        for eager, compiled, reference in zip(eager_outputs, run(inputs), references, strict=True):
            if compiled.shape != reference.shape:
                raise WanSprintError(f"the compiled code gives {list(compiled.shape)} for {list(reference.shape)}")
            errors = zip(_errors(compiled, reference), _errors(eager, reference), MARGINS, strict=True)
            for error, explained, margin in errors:
                if not error <= margin * explained + FP32_ERROR:
                    raise WanSprintError(
                        f"the compiled code gives wrong numbers (error {error:.2g}; rounding explains {explained:.2g})"
                    )


def check_memory(spec: GraphSpec, run: FlatCall, device: torch.device) -> None:
    """Raises if calls of the package leave memory allocated. The first call may, since it allocates workspaces."""
    inputs = _checked_examples(spec, 0, device)

    def call() -> None:
        run(list(inputs))
        gc.collect(1)

    call()
    leaked = min(_bytes_left_by(call, device) for _ in range(REPEATED_CALLS))
    if leaked > 0:
        raise WanSprintError(f"the compiled code leaks {leaked:,} bytes in each call, with torch {torch.__version__}")


def _bytes_left_by(call: Callable[[], None], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        before = torch.cuda.memory_allocated(device)
        call()
        torch.cuda.synchronize(device)
        return torch.cuda.memory_allocated(device) - before
    # The CPU's allocator keeps no count, but tells the profiler of each tensor that it makes or frees.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    return sum(event.self_cpu_memory_usage for event in profile.function_events)


def _errors(actual: Tensor, reference: Tensor) -> tuple[float, float]:
    """Returns the RMS error overall and in the worst row, both relative to the RMS of the whole reference."""
    reference = reference.float()
    squares = (actual.float() - reference).square().mean(-1) / reference.square().mean()
    return float(squares.mean().sqrt()), float(squares.max().sqrt())


def _checked_examples(spec: GraphSpec, turn: int, device: torch.device) -> list[Tensor]:
    return _examples(spec, {axis.name: axis.checked[turn] for axis in spec.axes}, device)


def _examples(spec: GraphSpec, sizes: Mapping[str, int], device: torch.device) -> list[Tensor]:
    torch.manual_seed(0)
    return [spec.example(wanted, sizes, device) for wanted in spec.inputs]
