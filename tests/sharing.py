"""A pytest plugin that deals the tests to the workers, and shares compiled packages and generated files among them.

A run that includes the test `BUILDER` builds the usual packages first. Any other test that starts a compile must then
have the marker `compiles`, or it fails. In other runs each test compiles what it needs.
"""

import os
import time
from pathlib import Path

import pytest
from filelock import FileLock
from xdist.scheduler import LoadFileScheduling

from harness.tiny_files import run_with_comfyui

BUILDER = "test_the_usual_packages_are_built_first"
BUILD_SECONDS = 1800
# These files use none of the usual packages, so one worker runs them while another builds.
MEANWHILE = ["other_cards", "interpreter", "sparse", "lora_properties", "eight_bit", "schedules", "matmul", "profiler"]
MEANWHILE += ["convert", "vae_engine", "dialects"]
# One worker takes all files of a group, so that only one loads the frontend, or starts the server with the libraries.
GROUPS = {
    "browser": ["canvas", "canvas_status", "speed_up", "bypass"],
    "libraries": ["picture", "sparse_hosts", "xformers", "attention"],
}
# The slowest of the other files follow, so that the workers end together.
SLOW = ["compile_backends", "stock_nodes", "variants", "set_loras", "pipeline", "faults", "memory", "fuse"]
SLOW += ["workers", "single_files", "sheets"]
SLOW += ["checkpoints", "gaps", "parallel", "examples", "executor", "patches", "command_line", "profile_node", "wiring"]
ORDER = ["compile", *MEANWHILE, *GROUPS["browser"], *GROUPS["libraries"], *SLOW]
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def file_of(test_id):
    """Returns `fuse` for a test in test_fuse.py."""
    return Path(test_id.partition("::")[0]).stem.removeprefix("test_")


class GroupScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        file = file_of(nodeid)
        return next((group for group, files in GROUPS.items() if file in files), file)


def pytest_xdist_make_scheduler(config, log):
    return GroupScheduling(config, log) if config.getoption("dist") == "loadfile" else None


def pytest_configure(config):
    config.addinivalue_line("markers", "compiles: starts a compile, which costs about 10 s for each graph")


def pytest_collection_modifyitems(items):
    """Workers take whole files, in this order."""
    places = {name: place for place, name in enumerate(ORDER)}
    items.sort(key=lambda item: places.get(file_of(item.nodeid), len(places)))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The one folder that all workers of this run have in common."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if IS_WORKER else base


@pytest.fixture(scope="session")
def comfyui_files(shared):
    folder = shared / "from ComfyUI"
    with FileLock(shared / "from ComfyUI.lock"):
        if not (folder / "classes.json").exists():
            run_with_comfyui("comfyui_files.py", folder)
    return folder


@pytest.fixture(scope="session")
def builds_first(request):
    return any(item.name == BUILDER for item in request.session.items)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caché of packages", numbered=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANSPRINT_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def compile_log(tmp_path_factory, shared, builds_first):
    """The file to which `sitecustomize` adds a line for each compile that this worker starts."""
    log = tmp_path_factory.getbasetemp() / "compiles.log"
    log.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HARNESS_COMPILE_LOG", str(log))
        if builds_first and os.name == "posix":
            from harness import compiler

            with FileLock(shared / "compiler.lock"):
                compiler.install(shared / "compiler")
            patch.setenv("PATH", str(shared / "compiler"), prepend=os.pathsep)
        yield log


@pytest.fixture(autouse=True)
def usual_packages(request, shared, builds_first, cache, compile_log):
    """Brings the other workers' packages. They arrive between tests, so a test sees only its own changes."""
    item = request.node
    built = shared / "the usual packages are built"
    if builds_first and item.name != BUILDER and file_of(item.nodeid) not in MEANWHILE:
        wait_for(built)
    if IS_WORKER:
        link_packages(shared.glob(f"*/{cache.name}/*.pt2"), cache)
    logged = compile_log.stat().st_size
    yield
    if item.name == BUILDER:
        built.touch()
    may_compile = any(map(item.get_closest_marker, ("compiles", "long", "gpu")))
    if builds_first and not may_compile and compile_log.stat().st_size > logged:
        pytest.fail("This test started a compile. Use the usual packages or eager(), or mark it `compiles`.")


def wait_for(path):
    deadline = time.monotonic() + BUILD_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            pytest.exit(f"{BUILDER} did not end within {BUILD_SECONDS} s.", returncode=1)
        time.sleep(0.1)


def link_packages(packages, cache):
    """Links each package whose key the cache lacks."""
    keys = {path.name.rpartition("-")[0] for path in cache.iterdir()}
    for path in packages:
        key = path.name.rpartition("-")[0]
        if key not in keys:
            keys.add(key)
            (cache / path.name).hardlink_to(path)
