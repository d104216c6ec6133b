"""A graph that is not Wan's, the checks of a new package, and torch's private parts going missing."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from studio import mentions

from harness.one_block import OneBlock
from harness.random_wan import TINY
from wansprint.compile import torch_private
from wansprint.compile.graphs import Package, compile_graphs
from wansprint.compile.options import Compilation
from wansprint.compile.spec import Axis, GraphSpec, Input, random_input
from wansprint.compile.worker import check_memory, check_numbers
from wansprint.util.errors import WanSprintError
from wansprint.util.libraries import features
from wansprint.util.quality import relative_error


@dataclass(frozen=True)
class Padding:
    pixels: int


def convolve(config, weights, image):
    return (F.silu(F.conv2d(image, weights["weight"], padding=config.pixels)),)


ROWS, COLUMNS = Axis("rows", 512, exported=24, checked=(5, 40)), Axis("columns", 512, exported=36, checked=(9, 3))
CONVOLUTION = GraphSpec(
    convolve,
    Padding(1),
    (Input("weight", torch.float32, (8, 4, 3, 3)),),
    (Input("image", torch.float32, (1, 4, ROWS, COLUMNS)),),
)


def test_any_graph_is_exported_for_every_size():
    cpu = torch.device("cpu")
    module = CONVOLUTION.export([random_input(each, CONVOLUTION.export_sizes, cpu) for each in CONVOLUTION.inputs])
    weight, image = torch.randn(8, 4, 3, 3), torch.randn(1, 4, 7, 50)
    assert torch.equal(module.module()(weight, image)[0], CONVOLUTION.eager({"weight": weight}, image)[0])


@pytest.mark.long
def test_any_graph_compiles(device, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    graph = compile_graphs([CONVOLUTION], Compilation("aoti"), device).graphs[CONVOLUTION]
    weights, image = {"weight": torch.randn(8, 4, 3, 3, device=device)}, torch.randn(1, 4, 7, 50, device=device)
    assert isinstance(graph, Package)
    assert relative_error(graph(weights, image)[0], CONVOLUTION.eager(weights, image)[0]) < 2e-3


def one_row(factor):
    return lambda y: y.index_copy(0, torch.tensor([len(y) - 1]), y[-1:] * factor)


@pytest.mark.parametrize(
    ("format", "dtype", "fault"),
    [
        (None, torch.float32, lambda y: y * 1.0001),
        (None, torch.float16, lambda y: y * 1.003),
        (None, torch.float16, one_row(1.01)),
        ("int8", torch.float32, lambda y: y * 1.01),
        ("fp8", torch.float32, lambda y: y * 1.03),
        ("fp8", torch.float32, one_row(1.1)),
        ("fp8", torch.float32, one_row(float("nan"))),
        ("fp8", torch.float32, lambda y: y * (1.05 if len(y) > 1024 else 1)),
    ],
)
def test_a_package_is_held_to_what_rounding_explains(format, dtype, fault):
    block, cpu = OneBlock.random(TINY, dtype, "cpu"), torch.device("cpu")
    spec = (block.quantized(format) if format else block).runner(None).specs.before
    check_numbers(spec, lambda inputs: spec.call_flat(spec.eager, *inputs), cpu)
    with pytest.raises(WanSprintError, match="wrong numbers"):
        check_numbers(spec, lambda inputs: list(map(fault, spec.call_flat(spec.eager, *inputs))), cpu)


def test_a_package_that_leaks_is_refused_and_one_that_keeps_a_workspace_is_not(device):
    spec, kept = OneBlock.random(TINY, torch.float32, "cpu").runner(None).specs.feed, []

    def keeping(most):
        def run(inputs):
            if len(kept) < most:
                kept.append(torch.empty(4096, dtype=torch.uint8, device=device))
            return spec.call_flat(spec.eager, *inputs)

        return run

    check_memory(spec, keeping(1), device)
    with pytest.raises(WanSprintError, match="leaks 4,096 bytes in each call"):
        check_memory(spec, keeping(100), device)


KEPT = []


@torch.library.custom_op("tests::leaks_under_aoti", mutates_args=())
def leaks_under_aoti(x: torch.Tensor) -> torch.Tensor:
    """A child process builds its package in the folder that it runs in."""
    if Path("package.pt2").exists():
        KEPT.append(x.clone())
    return x.clone()


leaks_under_aoti.register_fake(torch.empty_like)


def leaky(config, weights, x):
    return (leaks_under_aoti(x),)


@pytest.mark.long
def test_under_auto_a_package_that_leaks_gives_way_to_the_next_backend(device, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    spec = GraphSpec(leaky, None, (), (Input("x", torch.float32, (ROWS, 256)),))
    found = compile_graphs([spec], Compilation("auto"), device)
    assert found.backend == "jit" and mentions(found.text, "Not AOTInductor", "leaks 5,120 bytes")
    with pytest.raises(WanSprintError, match=r"AOTInductor cannot run: .*leaks"):
        compile_graphs([spec], Compilation("aoti"), device)


@pytest.mark.core
def test_kernel_tuning_reaches_this_torchs_row_kernels(monkeypatch):
    from torch._inductor.runtime import triton_heuristics
    from torch._inductor.runtime.hints import DeviceProperties

    monkeypatch.setattr(features, "lost", {})
    monkeypatch.setattr(triton_heuristics, "cached_autotune", lambda *_, configs, **__: configs)
    card = DeviceProperties("cuda", 0, 82, 86, 8, 65536, 1536, warp_size=32)
    with torch_private.tuned_reductions(torch.device("cuda", 0)):
        [config] = triton_heuristics.reduction({"x": 8192, "r0_": 8192}, triton_meta={"device": card, "signature": {}})
    assert (config.kwargs, features.lost) == ({"XBLOCK": 1, "R0_BLOCK": 1024}, {})


def test_a_missing_private_function_costs_only_the_tuning_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(features, "lost", {})
    monkeypatch.delattr("torch._inductor.runtime.triton_heuristics._reduction_configs")
    for _ in range(2):
        with torch_private.tuned_reductions(torch.device("cuda", 0)):
            pass
    [line] = features.lost.values()
    assert mentions(line, "tuning", "_reduction_configs")
    assert caplog.text.count(line) == 1
