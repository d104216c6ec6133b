"""The Doctor's report, its advice for machines that are not here, and what it leaves out."""

import getpass
import importlib.metadata
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from studio import MARGIN, compile_, fuse, load, mentions, optimize, quantize, stock_lora, through

from harness.graph import Graph
from wansprint.compile.toolchain import TRITONS, Interpreter, missing_for_triton, triton_in_metadata
from wansprint.doctor.privacy import redact
from wansprint.doctor.speed import VRAM, speed_table
from wansprint.engine.host import Host
from wansprint.engine.reporter import Reporter
from wansprint.pipeline.stock_block import diffusers_block
from wansprint.util.versions import release_of

pytestmark = pytest.mark.core

CONTEXT = 600 << 20


def report(studio, chain=None, model="fp8_scaled"):
    graph = Graph()
    inputs = {} if chain is None else {"model": through(chain, graph, load(graph, model))}
    graph.add("PreviewAny", "shown", source=graph.add("WanSprintDoctor", "doctor", **inputs))
    result = studio.run(graph)
    assert result.text("doctor") == result.text("shown")
    return result.text("doctor")


@pytest.mark.smoke
def test_it_reports_the_machine_and_no_user(studio):
    text = report(studio)
    print(text)
    titles = [section.partition("\n")[0] for section in text.split("\n\n")]
    assert titles == [
        *("Next step", "Versions", "ComfyUI", "Files", "Machine"),
        *("Compilers", "Probes", "What auto picks", "Cache"),
    ]
    facts = ["WanSprint 0.", f"torch {torch.__version__}", "torchao 0.17", "Version 0.", "Quantize: auto chose "]
    facts.append(f"Frontend: {importlib.metadata.version('comfyui-frontend-package')}")
    facts += ["Compile: AOTInductor", "Attention: Self-attention: ", "SDPA's default kernel: works", ", writable"]
    facts += ["Use a GPU"] if "--cpu" in studio.flags else [torch.cuda.get_device_name(), "Triton: works"]
    assert [fact for fact in facts if fact not in text] == []
    assert "section failed" not in text
    assert not re.search(rf"\b{getpass.getuser()}\b|127\.0\.0\.1", text)


def test_with_a_model_it_gives_its_needs_and_the_nodes_that_it_lacks(studio):
    text = report(studio, [fuse("lightning"), quantize(format="int8"), compile_(backend="jit")])
    facts = ["3 blocks, 256 wide", "Fused LoRAs: 1.", "Quantize: INT8", "Compile: jit", "1280×720×81 needs "]
    assert [fact for fact in facts if fact not in text] == []
    assert mentions(text, "Pass", "WanSprint Attention") and not mentions(text, "Pass", "Quantize")
    assert "lightning" not in text
    text = report(studio, [stock_lora("lightning"), stock_lora("lightning")])
    assert mentions(text, "Pass", "WanSprint Optimize") and "lightning" not in text
    assert "Pass this" not in report(studio, [optimize("exact")])


@pytest.fixture
def on_6_gib(studio):
    """This process holds the rest of a card."""
    held = []
    if "--cpu" not in studio.flags:
        studio.forget()
        held.append(torch.empty(torch.cuda.mem_get_info()[0] - (VRAM - CONTEXT), dtype=torch.uint8, device="cuda"))
    yield studio
    held.clear()
    torch.cuda.empty_cache()


def test_speed_times_a_block_stocks_way_and_ours_with_no_model(on_6_gib):
    graph = Graph()
    graph.add("WanSprintDoctor", "doctor", speed=True)
    text = on_6_gib.run(graph).text("doctor")
    print(section := text.partition("\n\nSpeed\n")[2].partition("\n\n")[0])
    rows = re.findall(r"  (\w.*?) +([\d.]+) +([\d.]+)× +([\d.]+)%", section)
    names, times, speeds, errors = zip(*((name, *map(float, figures)) for name, *figures in rows), strict=True)
    assert names == ("Stock ComfyUI, 16-bit file", "Stock ComfyUI, FP8 file", "WanSprint, balanced")
    assert speeds == pytest.approx([times[0] / ms for ms in times], rel=0.1, abs=0.01)
    # On a card the clock chooses the format.
    [format] = re.findall(r"WanSprint ran compiled by AOTInductor, with (INT8|FP8)", section)
    assert format == "INT8" or "--cpu" not in on_6_gib.flags
    assert errors[0] == 0 < errors[1] < 10 and 0 < errors[2] < errors[1] * (1 if format == "INT8" else MARGIN)


@pytest.mark.gpu
def test_with_diffusers_as_stock_the_blocks_are_timed_within_8_gib():
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(((8 << 30) - CONTEXT) / torch.cuda.mem_get_info()[1])
    try:
        assert len(list(speed_table({"diffusers": diffusers_block}, device, torch.bfloat16, Reporter(), Host()))) == 5
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_model_that_is_not_wan_still_gets_a_report(cpu):
    text = report(cpu, [], model=lambda graph: graph.add("HarnessTinyFlux"))
    assert "WanSprint needs a Wan model" in text
    assert "Compile: AOTInductor" in text


@pytest.fixture
def portable(tmp_path):
    """ComfyUI's portable Python, as it is unpacked."""
    executable = r"C:\Users\Ann Lee\ComfyUI\python_embeded\python.exe"
    return Interpreter("win32", executable, (3, 13, 9), tmp_path / "Include", (3, 9), rocm=False, has_triton=False)


def test_portable_python_is_told_of_triton_windows_and_of_its_missing_folders(portable):
    triton, folders = missing_for_triton(portable)
    assert triton.remedy == f'Run: "{portable.executable}" -m pip install "triton-windows<3.10"'
    assert "include and libs" in folders.cause
    assert mentions(folders.remedy, "/python/3.13.9 ", f'-C "{portable.include.parent}"', "tools/include tools/libs")

    installed = replace(portable, has_triton=True)
    for path in (portable.include / "Python.h", portable.include.parent / "libs" / "python313.lib"):
        assert missing_for_triton(installed) == [folders]
        path.parent.mkdir()
        path.touch()
    assert missing_for_triton(installed) == []


def test_the_triton_that_it_names_is_the_one_that_this_torch_asks_for():
    import triton

    [lack] = missing_for_triton(replace(Interpreter.this(), has_triton=False))
    major, minor = map(int, triton.__version__.split(".")[:2])
    assert f'"triton<{major}.{minor + 1}"' in lack.remedy
    assert triton_in_metadata() == (major, minor)
    assert TRITONS.get(release_of("torch")) == (major, minor), "Add this torch to TRITONS in compile/toolchain.py."


def test_names_and_secrets_are_taken_out_of_windows_paths():
    environment = {"USERPROFILE": r"C:\Users\Ann Lee", "USERNAME": "Ann Lee", "CIVITAI_API_KEY": "0123456789"}
    lines = {
        r'"C:\Users\Ann Lee\Comfy\python.exe" -m pip': r'"%USERPROFILE%\Comfy\python.exe" -m pip',
        r"'c:\\users\\ann lee\\AppData'": r"'%USERPROFILE%\\AppData'",
        r"D:\Ann Lee\cache, writable": r"D:\%USERNAME%\cache, writable",
        r"C:\Users\ANNLEE~1\AppData": r"C:\Users\<hidden>\AppData",
        "key 0123456789, hf_abcdefghijklmnop": "key <hidden>, <hidden>",
        "https://ann:secret@proxy.example/": "https://<hidden>@proxy.example/",
    }
    assert {line: redact(line, environment, "win32") for line in lines} == lines


def test_a_command_still_runs_without_the_users_name(tmp_path):
    home = tmp_path / "ann"
    program = Path(home, "ann-venv", "python")
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\necho ran")
    program.chmod(0o755)
    environment = {"HOME": str(home), "USER": "ann"}
    command = redact(f"{program} -m pip", environment, "linux")
    assert command == "${HOME}/${USER}-venv/python -m pip"
    assert subprocess.check_output(command, shell=True, env=environment, text=True) == "ran\n"


def test_retime_removes_the_kept_timings_and_nothing_else(cpu, cache):
    (timing := cache / "timing-0123456789abcdef.txt").write_text("{}")
    before = set(cache.iterdir())
    report(cpu)
    assert timing.exists()
    graph = Graph()
    graph.add("WanSprintDoctor", "doctor", retime=True)
    assert mentions(cpu.run(graph).text("doctor"), "Removed", "timings")
    assert set(cache.iterdir()) == {path for path in before if not path.name.startswith("timing-")}
