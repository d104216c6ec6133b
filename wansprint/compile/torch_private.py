"""Builds and loads packages through torch's private APIs, which are tested on torch 2.8 to 2.16."""

import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..util.libraries import features
from .spec import Job

FlatCall = Callable[[list[Tensor]], Sequence[Tensor]]

TUNING = "Kernel tuning"
# A call of an AOTInductor package waits until one of its runners has ended on the card. With one, the CPU could not
# launch a block's next chunk while the card works on the last.
RUNNERS = 4
JIT_OPTIONS: dict[str, object] = {
    # Kernels' names end up in paths, which Windows limits to 260 characters.
    "triton.descriptive_names": False,
    # Autotuning at load must not choose how a reduction is split, or a restart would change a seed's video.
    "dynamic_scale_rblock": False,
    # CUDA graphs would keep a copy of every block's weights, since those are inputs.
    "triton.cudagraphs": False,
    # `Package` checks the inputs, also where a size is 1.
    "size_asserts": False,
    # torch 2.14 would leave out the code of tile sizes that lost the autotuning, and fail to find it at load.
    "keep_static_cubin_raw": True,
}


def build_aoti(_: Job, program: torch.export.ExportedProgram, options: dict[str, object], path: Path) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def build_jit(job: Job, program: torch.export.ExportedProgram, options: dict[str, object], path: Path) -> None:
    """Runs the part of torch.compile that follows Dynamo, and saves its artifact. No guard can cause a recompile."""
    from torch._inductor import config, standalone_compile

    module = program.graph_module
    for node in module.graph.output_node().all_input_nodes:
        node.meta["example_value"] = node.meta["val"]  # `standalone_compile` looks for the symbolic sizes there.
    tensors = module.graph.find_nodes(op="placeholder")
    sizes = [tensors[i].meta["val"].shape[j] for i, j in job.spec.axes.values()]
    # Dynamic sizes become the first inputs, as Dynamo has them. torch 2.14 does not read them all from the tensors.
    with module.graph.inserting_before(tensors[0]):
        for number, size in enumerate(sizes):
            module.graph.placeholder(f"size_{number}").meta["val"] = size
    module.recompile()
    inputs = [*sizes, *(node.meta["val"] for node in tensors)]
    with config.patch({**options, **_supported(JIT_OPTIONS)}):
        standalone_compile(module, inputs, dynamic_shapes="from_graph").save(path=str(path))


def open_jit(job: Job, path: Path) -> FlatCall:
    from torch._inductor import CompiledArtifact, config

    device = job.device
    dynamic_axes = list(job.spec.axes.values())
    settings = _supported({**JIT_OPTIONS, "compile_threads": 1, "cpp.vec_isa_ok": device.type == "cpu"})
    with torch.inference_mode(False), torch.no_grad(), config.patch(settings), tuned_reductions(device):
        artifact = CompiledArtifact.load(path=str(path))
    return lambda tensors: artifact(*(tensors[i].shape[j] for i, j in dynamic_axes), *tensors)


def open_aoti(job: Job, path: Path) -> FlatCall:
    index = -1 if job.device.index is None else job.device.index
    # The public `aoti_load_package` first probes the CPU's vector instructions, which takes 20 to 40 s and a compiler.
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, RUNNERS, index).run


BUILDERS = {"aoti": build_aoti, "jit": build_jit}
OPENERS = {"aoti": open_aoti, "jit": open_jit}


def drop_cublas_workspaces() -> None:
    """Frees the workspace that torch keeps for each stream that ran a matmul. torch allocates it again if needed."""
    with features.using("Freeing cuBLAS's workspaces"):
        torch._C._cuda_clearCublasWorkspaces()


def prepare_inductor(device: torch.device) -> dict[str, object]:
    """Patches Inductor for good, so only a child process may call it. Returns defaults for the user's options."""
    from torch._inductor import config

    # The slow probe of vector instructions is needless: a GPU graph has no CPU kernel, and a CPU's flags say enough.
    with features.using("Skipping Inductor's probe of the CPU"):
        config.cpp.vec_isa_ok = device.type == "cpu"
        if device.type == "cpu":
            _skip_extension_probes()
    with features.using("Mending AOTInductor's declarations"):
        _keep_writers_alive()
    if device.type == "cpu":
        with features.using("Compiling FP8 for a CPU"):
            _declare_fp8()
    elif _is_tuned(device):
        with features.using(TUNING):
            _use_native_instructions()
    defaults: dict[str, object] = {
        # Memory traffic is the cost here, so compute an intermediate twice before storing it in fp32.
        "realize_opcount_threshold": 1000,
        "realize_reads_threshold": 100,
        "realize_acc_reads_threshold": 100,
        # `rows` is made by BlockRunner and is always in range.
        "assert_indirect_indexing": False,
        # Each child builds one wrapper, so a precompiled header would be used once.
        "aot_inductor.precompile_headers": False,
        # The wrapper only launches kernels.
        "aot_inductor.compile_wrapper_opt_level": "O0",
    }
    return _supported(defaults)


def load_compiler(device: torch.device) -> None:
    """Does the part of a compile that needs no graph: it imports the compiler, and lets Triton look at the machine."""
    with suppress(Exception):  # The compile does the same, and reports any failure.
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch.export._trace")
        if device.type == "cuda":
            from torch.utils._triton import triton_hash_with_backend

            triton_hash_with_backend()


def _supported(options: dict[str, object]) -> dict[str, object]:
    known = set(torch._inductor.list_options())
    return {name: value for name, value in options.items() if name in known}


def _skip_extension_probes() -> None:
    """Stops the probes of AVX-512 extensions, which ignore `vec_isa_ok` and take seconds. Our kernels need none."""
    from torch._inductor.cpu_vec_isa import VecISA

    VecISA.check_build = lambda *_: False  # type: ignore[method-assign]


def _keep_writers_alive() -> None:
    """Keeps AOTInductor from using a C++ array outside the scope that declares it, which the compiler refuses.

    torch 2.11 remembers a declaration by the `id` of the function that wrote it, and Python reuses a freed `id`.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare = CppWrapperCpu.codegen_int_array_var
    writers = []

    def declare_and_keep(wrapper: Any, int_array: str, writeline: Any, *args: Any, **kwargs: Any) -> str:
        writers.append(writeline)
        return declare(wrapper, int_array, writeline, *args, **kwargs)

    CppWrapperCpu.codegen_int_array_var = declare_and_keep  # type: ignore[method-assign,assignment]


def _is_tuned(device: torch.device) -> bool:
    """Tells whether the device is an NVIDIA GPU, whose row reductions are instruction-bound and gain from tuning."""
    return device.type == "cuda" and not torch.version.hip


def _use_native_instructions() -> None:
    from torch._inductor.codegen.triton import TritonOverrides

    overrides: Any = TritonOverrides
    # Each of these is one instruction, where Inductor's NaN-safe helpers take three.
    overrides.maximum = staticmethod(lambda a, b: f"tl.maximum({a}, {b}, tl.PropagateNan.ALL)")
    overrides.minimum = staticmethod(lambda a, b: f"tl.minimum({a}, {b}, tl.PropagateNan.ALL)")
    # exp2 and the reciprocal are one instruction each, accurate to an ulp or two. tl.sigmoid would divide exactly.
    sigmoid = (
        'tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [1 + tl.exp2({} * -{})], tl.float32, True, 1)'
    )
    overrides.sigmoid = staticmethod(lambda x: sigmoid.format(x, math.log2(math.e)))


@contextmanager
def tuned_reductions(device: torch.device) -> Iterator[None]:
    """Sets our reduction tiles during a build, or during the load of a `jit` package, which may rebuild kernels."""
    with ExitStack() as undo:
        if _is_tuned(device):
            with features.using(TUNING):
                undo.enter_context(_patch_reduction_configs())
        yield


def _patch_reduction_configs() -> AbstractContextManager[object]:
    import triton
    from torch._inductor.runtime import triton_heuristics

    original = triton_heuristics._reduction_configs

    def configs(**kernel: Any) -> list[triton.Config]:
        if kernel["size_hints"].keys() != {"x", "r0_"}:  # A user's option may tile in more dimensions.
            return original(**kernel)
        # Eight values a thread make 16-byte loads, and 1024 divides the width. The default has four, in 2048.
        tuned = triton.Config({"XBLOCK": 1, "R0_BLOCK": 1024}, num_warps=4, num_stages=1)
        return [tuned, *original(**kernel)] if kernel["inductor_meta"].get("max_autotune") else [tuned]

    return patch.object(triton_heuristics, "_reduction_configs", configs)


def _declare_fp8() -> None:
    """Includes the header of at::Float8_e4m3fn, which the CPU wrapper uses but omits before torch 2.13."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    write_header = CppWrapperCpu.write_header

    def write_with_fp8(wrapper: Any) -> None:
        write_header(wrapper)
        wrapper.header.writeline("#include <c10/util/Float8_e4m3fn.h>")
        wrapper.header.writeline("namespace at { using c10::Float8_e4m3fn; }")

    CppWrapperCpu.write_header = write_with_fp8  # type: ignore[method-assign]
