"""Each form of the project, installed outside the checkout into a new environment, runs the main job."""

import json
import shutil
import zipfile

import av
import pytest
import tomllib
from studio import compile_, quantize

from harness import installs
from harness.environment import ROOT
from harness.examples import FIRST
from harness.installs import NewEnvironment, run
from harness.server import Server
from harness.tiny_files import shrink, write_start_image
from harness.tiny_pipelines import pipeline


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return installs.repository(tmp_path_factory.mktemp("source"))


@pytest.fixture
def cache_without_patch_embed(cpu, copied_cache):
    """Gives a cache without the smallest graph, so that the installed copy has to compile too."""
    cpu.sample([quantize(format="int8"), compile_()])
    for package in (folder := copied_cache()).glob("patch_embed-*"):
        package.unlink()
    return folder


def by_git_clone(source, pack, _):
    run("git", "clone", source.as_uri(), pack, cwd=source)


def from_the_registrys_zip(source, pack, folder):
    with zipfile.ZipFile(installs.registry_zip(source, folder)) as archive:
        archive.extractall(pack)
    assert {path.name for path in pack.iterdir()} & {"tests", "scripts", "benchmarks", ".ci"} == set()


@pytest.mark.long
@pytest.mark.parametrize(
    ("install", "name"), [(by_git_clone, "my Wan-pack v1.0 (é)"), (from_the_registrys_zip, "wansprint")]
)
def test_the_node_pack(install, name, source, models, cache_without_patch_embed, tmp_path):
    environment = installs.comfyui_environment(tmp_path / "venv")
    pack, before = tmp_path / "ComfyUI/custom_nodes" / name, environment.versions()
    install(source, pack, tmp_path)
    run(environment.python, "install.py", cwd=pack)
    after = environment.versions()
    assert before < after
    assert {"torch", "comfyui-frontend-package"} <= {line.split("==")[0] for line in before}
    assert "torchao" in {line.split("==")[0] for line in after - before}

    # Another release, as a wheel beside the pack would be. Neither the nodes nor their compiler may import it.
    (tmp_path / "other/wansprint").mkdir(parents=True)
    (tmp_path / "other/wansprint/__init__.py").write_text("raise SystemExit('the other release')")
    variables = {"WANSPRINT_CACHE": str(cache_without_patch_embed), "PYTHONPATH": str(tmp_path / "other")}
    with Server(tmp_path / "ComfyUI", models, ["--cpu"], variables, installed_in=environment.python) as server:
        write_start_image(server.base / "input")
        prompt = shrink(json.loads((pack / f"examples_workflows/api/{FIRST}.json").read_text(encoding="utf-8")))
        said = json.dumps(server.run(prompt).entry["wansprint"])
        assert FIRST in server.request("/workflow_templates")[name]
        assert any(script.endswith("/status.js") for script in server.request("/extensions"))
    assert "auto chose INT8" in said and "AOTInductor: compiled in" in said
    [video] = (tmp_path / "ComfyUI/output").rglob("*.mp4")
    assert frame_count(video) == 9
    baked = run(environment.python, "-m", "wansprint", "bake", models / "diffusion_models/fp16.safetensors", cwd=pack)
    assert "30 layers are FP8" in baked


def as_wheel(source, folder):
    wheel = installs.wheel(source, folder / "dist")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if name.endswith(".safetensors")] == []
    return wheel


def by_git_url(source, _):
    return f"git+{source.as_uri()}"


@pytest.mark.long
@pytest.mark.parametrize("form", [as_wheel, by_git_url])
def test_the_python_package(form, source, models, cache_without_patch_embed, tmp_path):
    environment = NewEnvironment(tmp_path / "venv", ["torch"])
    before = environment.versions()
    environment.pip("install", form(source, tmp_path))
    assert before < environment.versions()
    pipeline("i2v").save_pretrained(tmp_path / "wan")
    write_start_image(tmp_path)
    shutil.copy(models / "loras/lightx2v.safetensors", tmp_path)

    def wansprint(line):
        command = [environment.folder / "bin/wansprint", *line.split(), "--device", "cpu", "--json"]
        return json.loads(run(*command, cwd=tmp_path, WANSPRINT_CACHE=str(cache_without_patch_embed)))

    assert "AOTInductor: compiled in" in "".join(wansprint("compile wan")["lines"])
    job = "--prompt kite --image example.png --size 64x48 --frames 9 --steps 4 --cfg 1 --lora lightx2v.safetensors:3,1"
    result = wansprint(f"generate wan {job}")
    assert (result["report"]["quantize"], result["report"]["compile"]) == ("int8", "aoti")
    assert frame_count(tmp_path / result["path"]) == 9
    (tmp_path / "models").symlink_to(models)
    (tmp_path / "rows.csv").write_text("name,prompt\nkite,a kite\nsea,the sea")
    files = "tiny_ti2v.safetensors --umt5 tiny_umt5.safetensors --vae tiny_vae_22.safetensors --comfyui ."
    assert wansprint(f"generate {files} --size 64x32 --frames 5 --steps 2 --jobs rows.csv -o clips")["rendered"] == 2
    assert wansprint("doctor")["sections"]["Versions"][0] == f"WanSprint {project()['version']}"
    assert wansprint("bake wan --lora lightx2v.safetensors:3,1")["files"][1]["fp8_layers"] == 30
    assert wansprint("profile wan --tokens 40 --runs 1 --warmup 0")["profile"]["complete"]


def frame_count(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode(video=0))


def project():
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_the_wheel_asks_for_all_that_the_node_pack_does():
    lines = {line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")}
    assert lines | {"torch", "torchao>=0.15"} <= set(project()["dependencies"])
