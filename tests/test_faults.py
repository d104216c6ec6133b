"""Cancels and kills, on a real server. After each, the next prompt works and nothing is left behind."""

import asyncio
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil
import pytest
from studio import Graphs, compile_, fuse, mentions, patch, quantize

from harness.environment import ROOT

pytestmark = pytest.mark.core

CHAIN = [fuse("lightx2v"), quantize(), compile_()]


@pytest.fixture
def reference(cpu):
    return cpu.sample(CHAIN)


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def is_compiler(process):
    """Leaves out the trial of the compiler, which a server makes before its first compile."""
    return "cc1plus" in command_of(process) and "trial.cpp" not in command_of(process)


def is_build(process):
    return "wansprint.compile.worker" in command_of(process)


def soon(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def have_ended(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    return all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def once_the_compiler_runs(server):
    """The server's child that started it, and all of the server's processes."""
    compiler = soon(lambda: next(filter(is_compiler, server.process.children(recursive=True)), None))
    children = server.process.children()
    return next(parent for parent in compiler.parents() if parent in children), server.process.children(recursive=True)


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2])
def test_servers_mend_one_cache_and_a_killed_one_leaves_nothing(reference, restart, copied_cache, tmp_path, count):
    cache, temporary = copied_cache(), tmp_path / "Ann's temp"
    temporary.mkdir()
    for package in cache.glob("patch_embed-*.pt2"):
        package.write_bytes(package.read_bytes()[:-100])
    # Another release, as a wheel beside the pack would be. Neither the nodes nor their compiler may import it.
    (tmp_path / "other/wansprint").mkdir(parents=True)
    (tmp_path / "other/wansprint/__init__.py").write_text("raise SystemExit('the other release')")
    path = os.pathsep.join(filter(None, [str(tmp_path / "other"), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:
        servers = [stack.enter_context(restart(cache, TMPDIR=str(temporary), PYTHONPATH=path)) for _ in range(count)]
        prompts = [(server, server.queue(server.prompt(CHAIN))) for server in servers]
        for server, prompt in prompts:
            video = server.video(server.wait(prompt))
            assert video.graphs() == Graphs("aoti", compiled=1, cached=2)
            assert video.distance(reference) == 0
        assert any(mentions(server.log, "patch_embed-", "damaged") for server in servers)
        before = sorted(cache.iterdir())
        names = [path.name.rpartition("-")[0] for path in before if not path.name.startswith("failure-")]
        assert len(set(names)) == len(names)

        killed, *others = servers
        killed.queue(killed.prompt(CHAIN[1:], model="new_patch_embed"))
        child, family = once_the_compiler_runs(killed)
        folder = Path(child.cwd()).parent
        killed.process.kill()
        assert have_ended(family)
        assert not folder.exists()
        assert sorted(cache.iterdir()) == before
        assert all(server.sample(CHAIN).distance(reference) == 0 for server in others)


@pytest.mark.compiles
def test_a_compile_that_is_killed_is_named_and_its_compilers_end(cpu, reference):
    prompt = cpu.queue(cpu.prompt(CHAIN[1:], model="new_patch_embed"))
    child, family = once_the_compiler_runs(cpu)
    folder = Path(child.cwd()).parent
    child.kill()
    assert mentions(cpu.wait(prompt).events["execution_error"]["exception_message"], "killed", "code -9")
    assert have_ended(family)
    assert not folder.exists()
    assert cpu.sample(CHAIN).distance(reference) == 0


@pytest.mark.smoke
def test_a_cancel_while_streaming_ends_the_sampler_and_the_next_prompt_works(studio):
    chain = [*CHAIN[:2], patch("no weights kept")]
    reference, logged = studio.sample(chain), len(studio.log)
    prompt = studio.queue(studio.prompt(chain, steps=9000))
    soon(lambda: re.search(r"[1-9]\d*/9000", studio.log[logged:]))
    studio.request("/interrupt", {})
    assert "execution_interrupted" in studio.wait(prompt).events
    assert studio.sample(chain).distance(reference) == 0


@pytest.mark.compiles
def test_compiling_shows_progress_and_a_cancel_leaves_nothing_behind(cpu, reference, cache):
    before = set(cache.iterdir())
    texts, bars = [], []

    async def cancel_once_the_compiler_runs():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{cpu.url}/ws?clientId=test") as socket:
            prompt_id = cpu.queue(cpu.prompt([compile_(options='{"max_fusion_size": 9}')]), client_id="test")
            async for message in socket:
                kind, data = message.json()["type"], message.json()["data"]
                assert kind not in ("execution_success", "execution_error")
                if kind == "wansprint.status" and data["node"] == "compile":
                    texts.append(data["text"])
                if kind == "progress" and data["node"] == "compile":
                    bars.append(data["value"])
                family = cpu.process.children(recursive=True)
                if any("compiling" in text for text in texts) and any(map(is_compiler, family)):
                    folders = [Path(child.cwd()) for child in cpu.process.children() if is_build(child)]
                    cpu.request("/interrupt", {})
                    return cpu.wait(prompt_id), family, folders
        raise AssertionError("the socket closed")

    result, family, folders = asyncio.run(asyncio.wait_for(cancel_once_the_compiler_runs(), 600))
    assert "execution_interrupted" in result.events
    assert "Compiling, " in texts[-1]
    assert bars[0] < bars[-1] < 100
    assert have_ended(family)
    assert folders
    assert not any(folder.exists() for folder in folders)
    assert all(path.suffix == ".pt2" for path in set(cache.iterdir()) - before)
    assert cpu.sample(CHAIN).distance(reference) == 0


SERVER = """
import subprocess, sys
from wansprint.compile.children import workspace
WRITER = "import os; here = os.getcwd(); print(here, flush=True)\\nwhile True: os.makedirs(here + '/a', exist_ok=True)"
with workspace() as folder:
    subprocess.call([sys.executable, "-c", WRITER], cwd=folder)
"""


def test_a_killed_server_leaves_no_process_and_no_folder_that_one_keeps_writing():
    with subprocess.Popen([sys.executable, "-c", SERVER], cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        folder, family = Path(server.stdout.readline().strip()), psutil.Process(server.pid).children()
        assert folder.name.startswith("wansprint-")
        server.kill()
    assert have_ended(family)
    assert not folder.exists()
