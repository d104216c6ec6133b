"""The C++ compiler and the Python that a compile runs on."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from studio import mentions
from test_command_line import python

from harness.one_block import OneBlock
from harness.random_wan import Size
from wansprint.compile import graphs
from wansprint.compile.children import CompileError
from wansprint.compile.options import Compilation
from wansprint.compile.toolchain import compiler_error, missing_compiler
from wansprint.engine.block import BlockConfig
from wansprint.engine.specs import block_specs
from wansprint.util.cache import store_package

NO_HEADERS = "trial.cpp(1): fatal error C1034: cstdio: no include path set"
ERRORS = [
    NO_HEADERS,
    r"C:\Temp\a.cpp(12): error C2065: 'x': undeclared identifier",
    r"C:\Temp\a.cpp(12,3): Fehler C2065: 'x': nichtdeklarierter Bezeichner",
    "LINK : fatal error LNK1104: cannot open file 'python312.lib'",
    "a.obj : error LNK2019: unresolved external symbol",
    "cl : Command line error D8021 : invalid numeric argument '/Wno-all'",
    "a.cpp:1:10: fatal error: Python.h: No such file or directory",
]


@pytest.mark.parametrize("line", ERRORS)
def test_the_line_that_matters_is_found_in_a_compilers_output(line):
    noise = (
        "C++ compile error\nCommand:\ncl /I a.cpp\na.cpp(3): warning C4244: conversion\ncl : warning D9002 : ignoring"
    )
    assert compiler_error(f"{noise}\r\n{line}\r\nmore") == line
    assert compiler_error(noise) is None


@pytest.mark.parametrize(
    ("script", "cause"), [(f'echo "{NO_HEADERS}"; exit 2', "C1034"), ("echo another program", "builds no program")]
)
def test_a_cl_on_the_path_counts_only_if_it_builds_a_program(tmp_path, monkeypatch, script, cause):
    assert missing_compiler() is None
    (program := tmp_path / "cl").write_text(f"#!/bin/sh\n{script}")
    program.chmod(0o755)
    monkeypatch.setenv("CXX", str(program))
    assert mentions(str(missing_compiler()), "does not work", cause)


def test_a_compiler_whose_trial_was_killed_is_tried_again(tmp_path, monkeypatch):
    (program := tmp_path / "cl").write_text("#!/bin/sh\nkill -9 $$")
    program.chmod(0o755)
    monkeypatch.setenv("CXX", str(program))
    assert missing_compiler() is None
    program.write_text("#!/bin/sh\necho another program")
    assert mentions(str(missing_compiler()), "builds no program")


def test_a_compile_keeps_the_users_site_packages_out_as_its_parent_does(tmp_path):
    """The child reports in place of compiling, also on a Python of its own, as Inductor starts one."""
    code = """
import pathlib, sys, torch
from wansprint.compile import children
children.LAUNCHER = (
    "import subprocess, sys; line = 'import sys; print(sys.flags.no_user_site, flush=True)'; exec(line); "
    "subprocess.call([sys.executable, '-c', line]); print('-s' in sys.orig_argv)"
)
child = children.Child("aoti", torch.device("cpu"), pathlib.Path(sys.argv[1]))
child.process.wait()
"""
    subprocess.run(**python("-s", "-c", code, tmp_path / "child"), check=True)
    assert (tmp_path / "child/log").read_text().split() == ["1", "1", "True"]
    assert not sys.flags.no_user_site


@pytest.mark.compiles
def test_children_that_were_started_ahead_end_with_their_folder_if_no_job_comes():
    before = set(psutil.Process().children())
    with graphs.PackageStore().expecting("aoti", torch.device("cpu")):
        started = set(psutil.Process().children()) - before
        [folder] = {Path(each.cwd()).parent for each in started if "-c" in each.cmdline()}
        assert folder.is_dir()
    assert not folder.exists() and not any(each.is_running() for each in started)


def test_a_failed_build_is_not_tried_after_a_restart_while_jit_is_cached(tmp_path, monkeypatch):
    """The builds are stood in for. test_compile_backends.py has the same with real ones, with --full."""
    tried = []

    def build(self, jobs, on_progress):
        tried.append(jobs[0].backend)
        if jobs[0].backend == "aoti":
            raise CompileError("compiling 'feed' failed: LNK1104.")
        (built := tmp_path / "built.jit").write_text("code")
        store_package(jobs[0].key, built)
        self._open_cached(jobs[0])
        return ()

    def after_a_restart(backend="auto"):
        tried.clear()
        monkeypatch.setattr(graphs, "package_store", graphs.PackageStore())
        return graphs.compile_graphs([graph], Compilation(backend), torch.device("cpu"))

    monkeypatch.setenv("WANSPRINT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(graphs.PackageStore, "_build", build)
    monkeypatch.setitem(graphs.OPENERS, "jit", lambda *_: None)
    weights = OneBlock.random(Size(128, 128, 1), torch.float32, "cpu").weights
    graph = block_specs(BlockConfig(1, 1e-6, None), weights, torch.float32).feed
    assert (after_a_restart().backend, tried) == ("jit", ["aoti", "jit"])
    again = after_a_restart()
    assert (again.backend, tried) == ("jit", []) and mentions(again.text, "Not AOTInductor", "LNK1104", "aoti")
    with pytest.raises(Exception, match="LNK1104"):
        after_a_restart("aoti")
    assert tried == ["aoti"]
    (other := tmp_path / "c++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv("CXX", str(other))
    assert (after_a_restart().backend, tried) == ("jit", ["aoti"])
