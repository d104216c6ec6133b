"""Builds one of our Triton kernels for a named card. As a script, it builds what another Python asks for."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction


class Request(NamedTuple):
    module: str
    kernel: str
    signature: dict[str, str]
    constants: dict[str, Any]
    hints: dict[tuple[int, ...], Any]
    options: dict[str, Any]
    capability: int


def build(request: Request) -> tuple[int, bytes]:
    """Gives the bytes of shared memory that the kernel needs, and its machine code."""
    kernel = getattr(importlib.import_module(request.module), request.kernel)
    kind = GluonASTSource if isinstance(kernel, GluonJITFunction) else ASTSource
    source = kind(kernel, request.signature, request.constants, request.hints)
    compiled = triton.compile(source, GPUTarget("cuda", request.capability, 32), request.options)
    return compiled.metadata.shared, compiled.asm["cubin"]


def build_in(process: subprocess.Popen[bytes], request: Request) -> tuple[int, bytes]:
    """Has a process that runs this script build it."""
    assert process.stdin and process.stdout
    pickle.dump(tuple(request), process.stdin)
    process.stdin.flush()
    answer = pickle.load(process.stdout)
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return answer


def serve() -> None:
    sys.path.insert(0, str(Path(__file__).parents[2]))
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        request = Request(*pickle.load(sys.stdin.buffer))
        try:
            pickle.dump(build(request), answers)
        except Exception as error:
            pickle.dump(f"{type(error).__name__}: {error}", answers)
        answers.flush()


if __name__ == "__main__":
    serve()
