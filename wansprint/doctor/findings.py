"""What is installed here, what each probe says, and what `auto` makes of it. Each function gives a section's lines."""

import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator

import psutil
import torch

from ..attention.backends import BACKENDS
from ..attention.choice import AttentionPlan, choose
from ..attention.guard import Tally
from ..attention.probe import Site, probe
from ..compile import cache, ladder, options, toolchain
from ..compile.triton_setup import Interpreter, setup_lacks, triton_lack
from ..load.fused import TARGETS, why_not_fused
from ..quantize.choice import choose_kernel, kernels_for, why_not
from ..quantize.fp8 import FP8, holds_fp8
from ..units import size_text
from ..version import own_version

LIBRARIES = (
    *("torchao", "triton", "triton-windows", "safetensors", "diffusers"),
    *("xformers", "sageattention", "flash-attn", "comfy-kitchen"),
)
HEAD_SIZE = 128
Check = Callable[[], None]
"""Cancels by raising."""


def versions() -> Iterator[str]:
    yield f"WanSprint {own_version()}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.release()}, {platform.machine()}"
    yield f"Interpreter: {sys.executable}"
    build = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    yield f"torch {torch.__version__}, built for {build or 'no CUDA'}"
    found = dict(zip(LIBRARIES, cache.installed_versions(LIBRARIES), strict=True))
    yield ", ".join(f"{name} {versions[0]}" for name, versions in found.items() if versions)
    yield f"Not installed: {', '.join(name for name, versions in found.items() if not versions) or 'none'}"


def machine(device: torch.device) -> Iterator[str]:
    if device.type == "cuda":
        (free, total), (major, minor) = torch.cuda.mem_get_info(device), torch.cuda.get_device_capability(device)
        yield f"Card: {torch.cuda.get_device_name(device)} ({device}), compute capability {major}.{minor}"
        yield f"VRAM: {size_text(total)}, {size_text(free)} free; allocator {torch.cuda.get_allocator_backend()}"
    else:
        yield f"Card: {'none, runs on the CPU' if device.type == 'cpu' else device}"
    memory = psutil.virtual_memory()
    yield f"RAM: {size_text(memory.total)}, {size_text(memory.available)} free; {os.cpu_count()} cores"


def compilers(device: torch.device) -> Iterator[str]:
    yield f"C++ compiler: {shutil.which(toolchain.compiler_name()) or 'not found'}"
    if device.type != "cuda":
        yield f"Triton: not used on {device.type}"
        return
    yield f"{'ROCm' if torch.version.hip else 'CUDA toolkit'}: {toolchain.toolkit_folder() or 'not found'}"
    lack = triton_lack(device)
    causes = [each.cause for each in setup_lacks(Interpreter.this()) or [lack] if each] if lack else []
    yield f"Triton: {'; '.join(causes) or 'works'}"


def probes(device: torch.device, dtype: torch.dtype, check: Check) -> Iterator[str]:
    yield f"Holding FP8: {'works' if holds_fp8(device) else 'no, so FP8 files are decoded by table'}"
    for kernel in kernels_for(device):
        check()
        yield f"{kernel.format.upper()} on {kernel.text}: {why_not(kernel, device, dtype) or 'works'}"
    for codes in TARGETS if device.type == "cuda" else ():
        check()
        yield f"Fusing to {'FP8' if codes == FP8 else 'INT8'} in one kernel: {why_not_fused(device, codes) or 'works'}"
    for backend in (backend for backend in BACKENDS if backend.runs_on(device)):
        check()
        verdict = probe(backend, _site(device, dtype))
        yield f"Attention on {backend.name}: {verdict.failure or f'works, error {verdict.error:.4f}'}"


def picks(device: torch.device, dtype: torch.dtype, check: Check) -> Iterator[str]:
    yield f"Quantize: {choose_kernel('auto', device, dtype).why}"
    lacks = {name: toolchain.lack_for(backend, device) for backend, name in options.BACKENDS.items()}
    rung = next((name for name, lack in lacks.items() if lack is None), "eager")
    reasons = [f"Not {name}: {lack.cause}." for name, lack in lacks.items() if lack]
    yield f"Compile: {rung}. {' '.join(reasons) or 'All that it needs is here.'}"
    yield from (f"Compile, earlier in this server: {failure}" for failure in ladder.failures())
    choice = choose(AttentionPlan.of("auto"), _site(device, dtype), Tally(), check=check)
    yield "Attention: " + " ".join(line for line in choice.text.splitlines() if not line.startswith("Not "))


def cache_state() -> Iterator[str]:
    sizes = [stat.st_size for stat in cache.stored().values()]
    yield f"Folder: {cache.cache_folder()}, {why_unwritable() or 'writable'}"
    yield f"{len(sizes)} packages in {size_text(sum(sizes))}; the limit is {size_text(cache.size_limit())}"


def why_unwritable() -> str | None:
    try:
        cache.cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.cache_folder(), buffering=0) as file:
            file.write(b"room?")
    except OSError as error:
        return f"not writable ({error.strerror})"
    return None


def _site(device: torch.device, dtype: torch.dtype) -> Site:
    return Site(device, dtype, HEAD_SIZE)
