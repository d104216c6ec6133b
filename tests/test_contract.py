"""What users' workflows, programs and files rely on. We may add at the end, and never change what a release had.

Each folder of tests/released/ was written by tests/released/record.py, which ran that release.
"""

import json
import os
import re
import subprocess
import sys
import urllib.error
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from released import surface
from safetensors.torch import load, load_file

import wansprint
from harness.client import OPENER
from harness.environment import ROOT
from harness.server import PACK_FOLDER
from harness.tiny_pipelines import pipeline
from wansprint.cli import generate
from wansprint.cli.console import Console
from wansprint.cli.parser import make_parser
from wansprint.graph.profile.summary import plain_table

FP8 = ("Quantize", {"format": "fp8"})


@dataclass(frozen=True)
class Release:
    folder: Path

    @property
    def contract(self):
        return json.loads((self.folder / "contract.json").read_text(encoding="utf-8"))

    @property
    def files(self):
        return zipfile.Path(self.folder / "files.zip")

    def text(self, name):
        return (self.files / name).read_text(encoding="utf-8")

    def model(self, models):
        """Puts its saved model among the server's, and gives the name."""
        path = models / "diffusion_models" / f"saved by {self.folder.name}.safetensors"
        if not path.exists():
            path.write_bytes((self.files / "model.safetensors").read_bytes())
        return path.name


RELEASES = [Release(path.parent) for path in sorted(Path(__file__).parent.glob("released/*/contract.json"))]
# What no record has yet. The next release's record takes its place.
UNRELEASED = {
    "nodes": {
        "WanSprintForecast": {
            "inputs": [
                {"name": "model", "type": "MODEL"},
                {"name": "tolerance", "type": "FLOAT", "default": 0.0, "min": 0.0, "max": 1.0, "step": 0.01},
            ],
            "required": ["model"],
            "outputs": ["MODEL"],
            "is_output": False,
        }
    }
}
CONTRACTS = {release.folder.name: release.contract for release in RELEASES} | {"unreleased": UNRELEASED}
CONTRACT = sorted({node for contract in CONTRACTS.values() for node in contract["nodes"]})


@pytest.fixture(params=RELEASES, ids=lambda release: release.folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def nodes(cpu):
    return surface.nodes(cpu)


def broken(part, today):
    form = as_stored if part == "nodes" else dict
    records = {name: form(each.get(part, {})) for name, each in CONTRACTS.items()}
    return [line for name, released in records.items() for line in surface.breaks(released, form(today), name)]


def as_stored(nodes):
    """A workflow stores its widgets' values by position, and its wires by their inputs' names."""
    return {
        kind: {
            **node,
            "inputs": [each for each in node["inputs"] if each["type"] in surface.WIDGETS],
            "wires": {each["name"]: each for each in node["inputs"] if each["type"] not in surface.WIDGETS},
        }
        for kind, node in nodes.items()
    }


def distance(latents, reference):
    return float((latents - reference).norm() / reference.norm())


@pytest.mark.parametrize(
    ("today", "is_kept"),
    [
        ({"inputs": ["a", "b", "c"], "required": ["a"], "default": 1, "new": 0}, True),
        ({"inputs": ["a", "b"], "required": [], "default": 1}, True),
        ({"inputs": ["a", "c"], "required": ["a"], "default": 1}, False),
        ({"inputs": ["a"], "required": ["a"], "default": 1}, False),
        ({"inputs": ["b", "a"], "required": ["a"], "default": 1}, False),
        ({"inputs": ["a", "b"], "required": ["a", "b"], "default": 1}, False),
        ({"inputs": ["a", "b"], "required": ["a"], "default": 2}, False),
        ({"inputs": ["a", "b"], "required": ["a"]}, False),
    ],
)
def test_only_an_optional_addition_at_the_end_keeps_a_contract(today, is_kept):
    assert any(surface.breaks({"inputs": ["a", "b"], "required": ["a"], "default": 1}, today)) != is_kept


@pytest.mark.core
def test_the_nodes_keep_their_inputs_and_outputs(nodes):
    assert broken("nodes", nodes) == []
    assert sorted(nodes) == CONTRACT, "Add the new node to UNRELEASED."


@pytest.mark.core
def test_each_help_page_names_its_nodes_inputs(cpu, nodes):
    for name, node in nodes.items():
        with OPENER.open(f"{cpu.url}/extensions/{PACK_FOLDER}/docs/{name}.md") as response:
            page = response.read().decode()
        assert [each["name"] for each in node["inputs"] if f"`{each['name']}`" not in page] == [], name


def test_the_routes_the_history_and_the_websocket_keep_their_keys(cpu, models):
    assert broken("templates", surface.templates(cpu)) == []
    assert broken("api", surface.api_keys(cpu, RELEASES[0].model(models))) == []


def test_the_commands_keep_their_flags(tmp_path, monkeypatch):
    """Most of generate's defaults depend on the model, so they are taken from a run on a folder, as a release had."""
    pipeline("t2v").save_pretrained(tmp_path / "wan")
    monkeypatch.setattr(generate, "_render_one", lambda args, source, orders, *_: (source.setup, orders.of_flags("")))
    setup, order = generate.run(
        make_parser().parse_args(["generate", str(tmp_path / "wan"), "--prompt=a"]), Console(True)
    )
    in_effect = vars(setup) | vars(setup.settings) | vars(order.clip) | {"size": list(order.clip.size)}
    today = surface.commands()
    command = today["commands"]["generate"]
    for flag, argument in command["flags"].items():
        if argument["default"] is None and flag not in ("--prompt", "--negative-prompt", "--fps"):
            argument["default"] = in_effect.get(flag.removeprefix("--").replace("-", "_"))
    assert command["positional"][0]["values"] == "?"  # The model may now be left out, for --like.
    command["positional"][0]["values"] = None
    assert broken("commands", today) == []


def test_the_python_names_keep_their_parameters_and_fields():
    paths = {path for release in RELEASES for path in release.contract["python"]}
    assert broken("python", {path: surface.python_name(path) for path in paths}) == []
    assert broken("report", surface.report_keys()) == []


def test_a_released_program_still_profiles_and_runs_a_graph(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(release.text("profiling.py"), {})


def examples(release):
    """Each one's name, canvas and API prompt."""
    names = release.contract["templates"]
    assert names
    for name in names:
        yield name, *(json.loads(release.text(f"examples_workflows/{form}{name}.json")) for form in ("", "api/"))


def test_a_released_canvas_gives_each_value_and_wire_to_the_same_input(release, nodes):
    """A canvas stores widgets' values and outputs' wires by position, and its API prompt has them by name."""
    for name, canvas, prompt in examples(release):
        sources = {link[0]: [str(link[1]), link[2]] for link in canvas["links"]}
        for node in (node for node in canvas["nodes"] if node["type"].startswith("WanSprint")):
            today = nodes[node["type"]]
            types = {each["name"]: each["type"] for each in today["inputs"]}
            widgets = [name for name, kind in types.items() if kind in surface.WIDGETS]
            wired = [slot for slot in node["inputs"] if slot["link"] is not None]
            inputs = dict(zip(widgets, node.get("widgets_values", []), strict=False))
            inputs |= {slot["name"]: sources[slot["link"]] for slot in wired if types.get(slot["name"]) == slot["type"]}
            assert inputs == prompt[str(node["id"])]["inputs"], name
            assert not any(surface.breaks([slot["type"] for slot in node["outputs"]], today["outputs"])), name


def test_a_released_api_prompt_lacks_nothing_but_its_files(release, cpu):
    """The server checks every node before it refuses a prompt, so nothing has to run."""
    for name, _, prompt in examples(release):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            cpu.request("/prompt", {"prompt": prompt})
        answer = json.load(refusal.value)
        assert answer["error"]["type"] == "prompt_outputs_failed_validation", answer
        for node, found in answer["node_errors"].items():
            for error in found["errors"]:
                value = prompt[node]["inputs"].get(error["extra_info"].get("input_name"))
                assert str(value).endswith((".safetensors", ".png")), (name, error)


def test_a_released_saved_model_gives_its_latents_and_is_saved_again_unchanged(release, cpu, models):
    name, expected = release.model(models), load((release.files / "latents.safetensors").read_bytes())["latents"]
    exact = cpu.run(surface.sampling(name, ("Attention", {"mode": "exact"})))
    assert distance(surface.latents(cpu, exact), expected) < cpu.rounding

    quantized = cpu.run(surface.with_save(surface.sampling(name, FP8)))
    assert 0 < distance(surface.latents(cpu, quantized), expected) < 0.012  # 3 dB over the measured 0.0081
    before = load_file(models / "diffusion_models" / name)
    after = load_file(cpu.file(quantized.output("Save")["files"][0]))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_released_profile_and_plan_give_the_same_stages_and_latents(release, cpu, models):
    name, profile = release.model(models), release.text("profile.json")
    table = plain_table(json.loads(profile))
    assert [row["part"] for row in json.loads(profile)["parts"] if row["part"] not in table] == []

    plain = surface.latents(cpu, cpu.run(surface.sampling(name, FP8)))
    for inputs, plan in (
        ({"profile": profile}, "plan_of_profile.json"),
        ({"plan_json": release.text("plan_of_profile.json")}, "plan_of_profile.json"),
        ({"plan_json": release.text("help_plan.json")}, "plan_of_help_plan.json"),
    ):
        result = cpu.run(surface.sampling(name, FP8, ("Executor", {"mode": "staged", **inputs})))
        assert surface.plan(result)["stages"] == json.loads(release.text(plan))["stages"]
        assert torch.equal(surface.latents(cpu, result), plain)


def light_modules():
    """All but the Triton kernels, and the package of `optimize`, which alone knows diffusers."""
    host = wansprint.optimize.__module__.split(".")[:2]
    for path in sorted((ROOT / "wansprint").rglob("*.py")):
        parts = list(path.relative_to(ROOT).with_suffix("").parts)
        imports_triton = re.search(r"^(from|import) triton", path.read_text(encoding="utf-8"), re.MULTILINE)
        is_kernel = "kernels" in parts and (imports_triton or "triton" in parts)
        if not is_kernel and parts[:2] != host:
            yield ".".join(parts).removesuffix(".__init__")


@pytest.mark.core
def test_the_engine_imports_neither_comfyui_nor_a_heavy_library():
    code = """
import importlib, sys
for module in sys.argv[1:]:
    importlib.import_module(module)
heavy = ("comfy", "torchao", "diffusers", "triton", "torch._inductor", "matplotlib")
print([name for name in heavy if name in sys.modules])
"""
    command, environment = [sys.executable, "-c", code, *light_modules()], {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output(command, env=environment, text=True).strip() == "[]"
