"""Inductor's private parts, and cuBLAS's in torch. They are tested on torch 2.8 to 2.16."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..util.libraries import features
from .spec import Job

FlatCall = Callable[[list[Tensor]], Sequence[Tensor]]

TUNING = "Kernel tuning"
JIT_OPTIONS: dict[str, object] = {
    # Kernels' names end up in paths, which Windows limits to 260 characters.
    "triton.descriptive_names": False,
    # A timing at load must not choose how a sum is split, or a restart would change a seed's video.
    "dynamic_scale_rblock": False,
    # They would keep a copy of every block's weights, which are inputs.
    "triton.cudagraphs": False,
    # `Package` checks the inputs, also where a size is 1.
    "size_asserts": False,
    # torch 2.14 would leave out the code of tile sizes that lost the autotuning, and fail to find it at load.
    "keep_static_cubin_raw": True,
}


def build_aoti(_: Job, program: torch.export.ExportedProgram, options: dict[str, object], path: Path) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def build_jit(job: Job, program: torch.export.ExportedProgram, options: dict[str, object], path: Path) -> None:
    """What torch.compile does after Dynamo, saved as its cache entries. With no Dynamo, no guard can recompile."""
    from torch._inductor import config, standalone_compile

    module = program.graph_module
    for node in module.graph.output_node().all_input_nodes:
        node.meta["example_value"] = node.meta["val"]  # where it looks for the symbols
    tensors = module.graph.find_nodes(op="placeholder")
    sizes = [tensors[i].meta["val"].shape[j] for i, j in job.spec.axes.values()]
    # They come first, as from Dynamo. In torch 2.14 the wrapper does not read them all from the tensors.
    with module.graph.inserting_before(tensors[0]):
        for number, size in enumerate(sizes):
            module.graph.placeholder(f"size_{number}").meta["val"] = size
    module.recompile()
    inputs = [*sizes, *(node.meta["val"] for node in tensors)]
    with config.patch({**options, **_known(JIT_OPTIONS)}):
        standalone_compile(module, inputs, dynamic_shapes="from_graph").save(path=str(path))


def open_jit(job: Job, path: Path) -> FlatCall:
    from torch._inductor import CompiledArtifact, config

    device = job.device
    places = list(job.spec.axes.values())
    settings = _known({**JIT_OPTIONS, "compile_threads": 1, "cpp.vec_isa_ok": device.type == "cpu"})
    with torch.inference_mode(False), torch.no_grad(), config.patch(settings), tuned_reductions(device):
        artifact = CompiledArtifact.load(path=str(path))
    return lambda tensors: artifact(*(tensors[i].shape[j] for i, j in places), *tensors)


def open_aoti(job: Job, path: Path) -> FlatCall:
    index = -1 if job.device.index is None else job.device.index
    try:
        # The public call first probes the CPU's vector instructions, which takes 20 to 40 s and a compiler.
        return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, index).run
    except (AttributeError, TypeError):
        from torch._inductor import aoti_load_package

        model = aoti_load_package(str(path), device_index=index)
        return lambda tensors: model(*tensors)


BUILDERS, OPENERS = {"aoti": build_aoti, "jit": build_jit}, {"aoti": open_aoti, "jit": open_jit}


def drop_cublas_workspaces() -> None:
    """torch keeps one for every stream that ran a matmul, and makes it again when needed."""
    with features.using("Freeing cuBLAS's workspaces"):
        torch._C._cuda_clearCublasWorkspaces()


def prepare_inductor(device: torch.device) -> dict[str, object]:
    """Patches Inductor, so it is for the child process only. Returns the options under the user's own."""
    from torch._inductor import config

    # Answers the same probe: a GPU graph has no CPU kernel, and a CPU's own flags say what it can run.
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
    return _known(defaults)


def _known(options: dict[str, object]) -> dict[str, object]:
    known = set(torch._inductor.list_options())
    return {name: value for name, value in options.items() if name in known}


def _skip_extension_probes() -> None:
    """Inductor probes AVX-512's extensions whatever `vec_isa_ok` says, for seconds each. Our kernels need none."""
    from torch._inductor.cpu_vec_isa import VecISA

    VecISA.check_build = lambda *_: False  # type: ignore[method-assign]


def _keep_writers_alive() -> None:
    """Keeps AOTInductor from using a C++ array outside the scope that declares it, which the compiler refuses.

    torch 2.11 remembers a declaration by the `id` of the function that wrote it, and Python reuses a freed `id`.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare, writers = CppWrapperCpu.codegen_int_array_var, []

    def declare_and_keep(wrapper: Any, int_array: str, writeline: Any, *args: Any, **kwargs: Any) -> str:
        writers.append(writeline)
        return declare(wrapper, int_array, writeline, *args, **kwargs)

    CppWrapperCpu.codegen_int_array_var = declare_and_keep  # type: ignore[method-assign,assignment]


def _is_tuned(device: torch.device) -> bool:
    """The tuning is for NVIDIA's cards, whose row kernels are bound by instructions."""
    return device.type == "cuda" and not torch.version.hip


def _use_native_instructions() -> None:
    from torch._inductor.codegen.triton import TritonOverrides

    def native(name: str) -> object:
        return staticmethod(lambda a, b: f"tl.{name}({a}, {b}, tl.PropagateNan.ALL)")

    # One instruction, where Inductor's NaN-safe helpers take three.
    for name in ("maximum", "minimum"):
        setattr(TritonOverrides, name, native(name))

    # Both steps are single instructions, good to a unit or two in the last place. tl.sigmoid divides exactly.
    sigmoid = (
        'tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [1 + tl.exp2({} * -{})], tl.float32, True, 1)'
    )
    TritonOverrides.sigmoid = staticmethod(lambda x: sigmoid.format(x, math.log2(math.e)))  # type: ignore[method-assign]


@contextmanager
def tuned_reductions(device: torch.device) -> Iterator[None]:
    """Around a build, and around the load of a `jit` package, which may have to build its kernels again."""
    with ExitStack() as undo:
        if _is_tuned(device):
            with features.using(TUNING):
                _tune_reductions(undo)
        yield


def _tune_reductions(undo: ExitStack) -> None:
    import triton
    from torch._inductor.runtime import triton_heuristics

    inductors_own = triton_heuristics._reduction_configs

    def configs(**kernel: Any) -> list[triton.Config]:
        if kernel["size_hints"].keys() != {"x", "r0_"}:  # as with an option that tiles in more dimensions
            return inductors_own(**kernel)
        # Eight values a thread make 16-byte loads, and 1024 divides the width. The default has four, in 2048.
        tuned = triton.Config({"XBLOCK": 1, "R0_BLOCK": 1024}, num_warps=4, num_stages=1)
        return [tuned, *inductors_own(**kernel)] if kernel["inductor_meta"].get("max_autotune") else [tuned]

    triton_heuristics._reduction_configs = configs
    undo.callback(setattr, triton_heuristics, "_reduction_configs", inductors_own)


def _declare_fp8() -> None:
    """Before torch 2.13 the CPU wrapper names at::Float8_e4m3fn without including it."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    write_header = CppWrapperCpu.write_header

    def write_with_fp8(wrapper: Any) -> None:
        write_header(wrapper)
        wrapper.header.writeline("#include <c10/util/Float8_e4m3fn.h>")
        wrapper.header.writeline("namespace at { using c10::Float8_e4m3fn; }")

    CppWrapperCpu.write_header = write_with_fp8  # type: ignore[method-assign]
