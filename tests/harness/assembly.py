"""Our Triton kernels as built for another card: their machine code, and a way to run them on this one."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import mangle_type

from wansprint.kernels import tiles
from wansprint.kernels.triton.launch import Launch


@dataclass(frozen=True)
class Assembly:
    shared: int
    spilled: int
    """Bytes that a thread keeps in memory, for lack of registers."""
    code: str

    @property
    def loop(self) -> set[str]:
        """The instructions of the longest loop."""
        jumps = re.finditer(r"BRA.*`\((\.L_x_\d+)\)", self.code)
        body = max((self.code[self.code.index(f"{jump[1]}:") : jump.start()] for jump in jumps), key=len)
        return set(re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", body))


def assembled(launch: Launch, capability: int) -> Assembly:
    """With the hints on alignment that a launch would give."""
    kernel, pairs = launch.kernel, list(zip(launch.kernel.params, launch.arguments, strict=True))
    constants = {each.name: value for each, value in pairs if value is None or each.is_constexpr}
    signature = {each.name: "constexpr" if each.name in constants else mangle_type(value) for each, value in pairs}
    aligned = {
        (each.num,): [["tt.divisibility", 16]]
        for each, value in pairs
        if each.name not in constants
        and (torch.is_tensor(value) or (type(value) is int and value % 16 == 0 and not each.do_not_specialize))
    }
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), launch.options)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    return Assembly(compiled.metadata.shared, int(re.findall(r"STACK:(\d+)", usage)[0]), code)


@contextmanager
def built_for(capability: int) -> Iterator[None]:
    """Our kernels take that card's tiles and instructions. Only the last step, the assembler, is for this one."""
    run = Launch.run

    def run_as_older(launch: Launch, device: Any) -> None:
        run(replace(launch, options={**launch.options, "arch": f"sm{capability}"}), device)

    with patch.object(tiles, "capability", lambda _: capability), patch.object(Launch, "run", run_as_older):
        yield
