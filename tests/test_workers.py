"""`wansprint generate --workers` and `--ray`, on real Ray. All of it listens on loopback."""

import hashlib
import ipaddress
import json
import os
import secrets
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from clips import UNCOMPILED, clips_in, python, results_in, single_files

from wansprint.batch.record import Record
from wansprint.kernels import select

# It starts two nodes of one core each, with a cache each, and ends them when its input is closed.
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for cache in sys.argv[1:]:
    os.environ["WANSPRINT_CACHE"] = cache
    cluster.add_node(num_cpus=1, num_gpus=0, object_store_memory=80 << 20, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
pytestmark = pytest.mark.skipif(os.name == "nt", reason="Ray has no cluster of several nodes on Windows")


@pytest.fixture
def flags(models, tmp_path):
    rows = [f"{index},light {index},{index}" for index in range(8)]
    (tmp_path / "rows.csv").write_text("\n".join(["name,prompt,seed", *rows]))
    return ["generate", *single_files(models), "--size", "32x32", "--frames", "5", "--jobs", tmp_path / "rows.csv"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Gives the address of a cluster, and its process."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    for name, value in {**settings, "RAY_AUTH_TOKEN": secrets.token_hex(32)}.items():
        monkeypatch.setenv(name, value)

    @contextmanager
    def start(*caches):
        with psutil.Popen(**python("-c", CLUSTER, *caches), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield process.stdout.readline().strip(), process

    return start


@contextmanager
def running(tmp_path, *arguments):
    """Runs the command in a process of its own, since Ray cannot be started anew with other settings."""
    log = tmp_path / "log"
    with log.open("w") as file:
        process = psutil.Popen(**python("-m", "wansprint", *arguments, "--json"), stdout=subprocess.PIPE, stderr=file)

        def wait_for(condition):
            while not (found := condition()):
                assert process.poll() is None, log.read_text()
                time.sleep(0.02)
            return found

        try:
            yield process, wait_for
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.communicate()


def workers_under(process):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if "ray::RayWorker" in " ".join(child.cmdline()):
                found.append(child)
    return found


def assert_only_on_loopback(process):
    listening = []
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            listening += [c.laddr.ip for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


def test_two_nodes_share_one_compile_and_a_killed_worker_costs_one_retry(wansprint, flags, cluster, cache, tmp_path):
    flags += ["--steps", "12", "--device", "cpu"]
    wansprint(*flags, "-o", "alone")
    # Each node has packages of its own, as two compiles would leave them. A zip file may have bytes after its end.
    caches = [tmp_path / "first", tmp_path / "second"]
    for folder in caches:
        folder.mkdir()
        for path in cache.glob("*.pt2"):
            content = path.read_bytes() + folder.name.encode()
            name = f"{path.name.rpartition('-')[0]}-{hashlib.sha256(content).hexdigest()[:16]}.pt2"
            (folder / name).write_bytes(content)
    folder = tmp_path / "clips"
    with cluster(*caches) as (address, nodes), running(tmp_path, *flags, "--ray", address, "-o", folder) as run:
        process, wait_for = run
        wait_for(lambda: len(list(folder.glob("*.mp4"))) >= 2)
        workers = workers_under(nodes)
        assert sorted(worker.environ()["WANSPRINT_CACHE"] for worker in workers) == list(map(str, caches))
        assert_only_on_loopback(nodes)
        workers[0].kill()
        result = json.loads(process.communicate(timeout=300)[0])
    assert (process.returncode, result["rendered"]) == (0, 8)
    assert (tmp_path / "log").read_text().count("A worker has died") == 1
    assert clips_in(folder) == clips_in(tmp_path / "alone")
    assert {Record.read(path).chosen["compile"] for path in folder.glob("*.mp4")} == {"aoti"}
    in_both = set.intersection(*({path.name for path in each.glob("*.pt2")} for each in caches))
    assert sorted(name.partition("-")[0] for name in in_both) == ["after", "before"]


def test_workers_on_this_machine_give_the_clips_of_one_and_leave_nothing_running(wansprint, flags, tmp_path, device):
    flags += ["--steps", "4", "--device", device.type, *(UNCOMPILED if device.type == "cpu" else [])]
    folder = tmp_path / "clips"
    with running(tmp_path, *flags, "--workers", "2", "-o", folder) as (process, wait_for):
        wait_for(lambda: len(workers_under(process)) == 2)
        assert_only_on_loopback(process)
        children = process.children(recursive=True)
        assert json.loads(process.communicate(timeout=300)[0])["rendered"] == 8
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(children, timeout=30)[1])
    wansprint(*flags, "-o", "alone")
    assert clips_in(folder) == clips_in(tmp_path / "alone")


@pytest.mark.long
def test_a_clip_that_kills_its_worker_twice_fails_alone(flags, cluster, tmp_path):
    (tmp_path / "rows.csv").write_text("name,prompt,steps,size\ndeadly,a,1000,256x256\nb,b,2,\nc,c,2,")
    folder = tmp_path / "clips"
    more = [*UNCOMPILED, "--workers", "1", "-o", folder]
    with cluster(tmp_path / "cache") as (address, nodes), running(tmp_path, *flags, *more, "--ray", address) as run:
        process, wait_for = run
        for _ in range(2):
            [worker] = wait_for(
                lambda: [
                    each
                    for each in workers_under(nodes)
                    if "collect" in str(each.cmdline()) or "render" in str(each.cmdline())
                ]
            )
            time.sleep(1)
            worker.kill()
            psutil.wait_procs([worker], timeout=10)
        assert process.wait(timeout=300) == 1
    deadly, *others = results_in(folder)
    assert "died twice" in deadly["error"] and [row["outcome"] for row in others] == ["done", "done"]


def test_a_worker_goes_by_the_first_ones_timings_whatever_its_own_cache_has(tmp_path, monkeypatch):
    monkeypatch.setenv("WANSPRINT_CACHE", str(tmp_path))

    def timings(selector, measured, is_reliable):
        monkeypatch.setattr(select, "_benchmark", lambda *_: (measured, is_reliable))
        return selector.timings("task", ["a", "b"], torch.device("cpu"), lambda: {"a": int, "b": int})

    first, second = select.KernelSelector(), select.KernelSelector()
    assert select.fastest(timings(first, {"a": 2.0, "b": 1.0}, False)) == "b"
    assert select.fastest(timings(second, {"a": 1.0, "b": 2.0}, True)) == "a"
    second.adopt(json.loads(json.dumps(first.used_timings)))
    assert select.fastest(timings(second, {"a": 1.0, "b": 2.0}, True)) == "b"
