"""A graph that is not Wan's, the check of a new package's numbers, and torch's private parts going missing."""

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
from wansprint.compile.worker import check_numbers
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


@pytest.mark.parametrize(("version", "tuned"), [("2.11.0+cu130", True), ("2.8.0", False), ("2.14.1", False)])
def test_a_torch_without_kernel_tuning_is_named(monkeypatch, version, tuned):
    monkeypatch.setattr(torch, "__version__", version)
    line = torch_private.why_not_tuned(torch.device("cuda", 0))
    assert line is None if tuned else mentions(line, "tuning", version)
    assert torch_private.why_not_tuned(torch.device("cpu")) is None


def test_a_missing_private_function_costs_only_the_tuning_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", "2.11.9")
    monkeypatch.setattr(features, "lost", {})
    monkeypatch.delattr("torch._inductor.runtime.triton_heuristics._reduction_configs")
    for _ in range(2):
        with torch_private.tuned_reductions(torch.device("cuda", 0)):
            pass
    [line] = features.lost.values()
    assert mentions(line, "tuning", "_reduction_configs")
    assert caplog.text.count(line) == 1
