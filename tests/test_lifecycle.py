"""Packages over a server's life: restarts, damage, a missing compiler, progress and cancelling."""

import asyncio
import shutil
from pathlib import Path

import aiohttp
import psutil
import pytest
from studio import Studio, compile_, fuse, quantize

from harness.client import PromptError

CHAIN = [fuse("lightx2v"), quantize(), compile_()]


@pytest.fixture
def reference(cpu):
    return cpu.sample(CHAIN)


@pytest.fixture
def copied_cache(reference, cache, tmp_path):
    return Path(shutil.copytree(cache, tmp_path / "cache"))


def is_compiler(process):
    try:
        return process.name() == "cc1plus"
    except psutil.NoSuchProcess:
        return False


def restart(tmp_path, models, cache, **environment):
    return Studio(tmp_path / "server", models, ["--cpu"], {"WANSPRINT_CACHE": str(cache), **environment})


def test_a_restart_compiles_nothing_and_without_a_compiler_only_auto_steps_down(
    cpu, reference, copied_cache, tmp_path, models
):
    with restart(tmp_path, models, copied_cache, CXX="no-such-compiler") as server:
        video = server.sample(CHAIN)
        assert "3 packages, loaded from the cache" in video.text("compile")
        assert video.distance(reference) == 0

        uncached = '{"max_fusion_size": 7}'
        eager = server.sample([*CHAIN[:2], compile_(backend="auto", options=uncached)])
        assert "Fell back to eager, which can be slower than stock" in eager.text("compile")
        assert "the C++ compiler 'no-such-compiler' was not found" in eager.text("compile")
        assert eager.distance(cpu.sample(CHAIN[:2])) == 0
        with pytest.raises(PromptError, match=r"Compile \(node compile\): AOTInductor cannot run: the C\+\+ compiler"):
            server.sample([*CHAIN[:2], compile_(options=uncached)])
        assert server.sample(CHAIN).distance(reference) == 0


def test_a_damaged_package_is_built_again(reference, copied_cache, tmp_path, models):
    for package in copied_cache.glob("stem-*.pt2"):
        package.write_bytes(package.read_bytes()[:-100])
    with restart(tmp_path, models, copied_cache) as server:
        video = server.sample(CHAIN)
    assert "compiled 1 of 3 packages" in video.text("compile")
    assert video.distance(reference) == 0


def test_a_compiler_that_fails_gives_one_line_and_is_not_tried_again(cpu, tmp_path, models):
    broken = tmp_path / "g++"
    fails_on_source = 'case "$*" in *.cpp*) echo "a.cpp:1: error: out of order"; exit 1;; esac'
    broken.write_text(f'#!/bin/sh\n{fails_on_source}\nexec {shutil.which("g++")} "$@"')
    broken.chmod(0o755)
    with restart(tmp_path, models, tmp_path / "cache", CXX=str(broken)) as server:
        first, second = (server.sample([compile_(backend="auto")]) for _ in range(2))
        assert server.log.count("the compiler's output") == 1
    assert "failed: a.cpp:1: error: out of order. The log has the details." in second.text("compile")
    assert first.distance(cpu.sample([])) < cpu.rounding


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
                if any("after: compiling" in text for text in texts) and any(map(is_compiler, family)):
                    folders = [Path(child.cwd()) for child in cpu.process.children()]
                    cpu.request("/interrupt", {})
                    return cpu.wait(prompt_id), family, folders
        raise AssertionError("the socket closed")

    result, family, folders = asyncio.run(asyncio.wait_for(cancel_once_the_compiler_runs(), 600))
    assert "execution_interrupted" in result.events
    assert "Compiling, " in texts[-1]
    assert bars[0] < bars[-1] < 100
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert folders
    assert not any(folder.exists() for folder in folders)
    assert all(path.suffix == ".pt2" for path in set(cache.iterdir()) - before)
    assert cpu.sample(CHAIN).distance(reference) == 0
