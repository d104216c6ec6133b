"""The example workflows, their API prompts, and the demo."""

import json
import subprocess
import sys
from pathlib import Path

import av
import pytest
from cases import cases

from harness.environment import ROOT
from harness.examples import EXAMPLES, FIRST, load_example, make_video
from harness.server import PACK_FOLDER
from harness.tiny_files import FILE_INPUTS, SIZES, shrink, write_start_image

NAMES = [
    "wan22_5b",
    "wan22_bake",
    "wan22_flf2v_4step",
    "wan22_i2v_12gb",
    "wan22_i2v_20step",
    "wan22_i2v_4step",
    "wan22_i2v_lightx2v",
    "wan22_i2v_long",
    "wan22_i2v_separate_nodes",
    "wan22_i2v_stock_vs_wansprint",
    "wan22_profile",
    "wan22_t2v_4step",
]


def workflow(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text(encoding="utf-8"))


def frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def test_the_template_browser_lists_and_serves_them(cpu):
    for prefix in ("", "/api"):
        assert cpu.request(f"{prefix}/workflow_templates")[PACK_FOLDER] == NAMES
    for name in NAMES:
        assert cpu.request(f"/api/workflow_templates/{PACK_FOLDER}/{name}.json") == workflow(name)


@pytest.mark.parametrize("name", cases(NAMES, in_ci=[name for name in NAMES if "t2v" not in name]))
def test_runs_on_the_tiny_model_and_every_node_of_ours_reports(cpu, name):
    write_start_image(cpu.base / "input")
    prompt = shrink(load_example(name))
    result = cpu.run(prompt)
    assert {warning["code"] for warning in result.entry["wansprint"]["warnings"]} <= {
        "profile_limited",
        "videos_differ",
    }
    for node, entry in prompt.items():
        if entry["class_type"] == "SaveVideo":
            video = frames(cpu.file(result.output(node)["images"][0]))
            length = 3 * SIZES["length"] - 2 if name == "wan22_i2v_long" else SIZES["length"]
            assert [frame.shape for frame in video] == [(SIZES["height"], SIZES["width"], 3)] * length
            assert video[-1].std() > 1
        said = {
            "WanSprintOptimize": "8-bit weights, compiled",
            "WanSprintFuseLightx2v": "layers changed",
            "WanSprintQuantize": "INT8",
            "WanSprintCompile": "AOTInductor: ",
            "WanSprintAttention": "Guard: worst error",
            "WanSprintQuantizeTextEncoder": "INT8 weights",
            "WanSprintSave": "layers are FP8",
            "WanSprintVAE": "Decoding in node",
            "WanSprintFuseLora": "layers changed",
            "WanSprintCompare": "Worst frame",
            "WanSprintDoctor": "Next step",
            "WanSprintProfile": "so a step takes",
        }
        if entry["class_type"] in said:
            assert said[entry["class_type"]] in result.text(node)


@pytest.mark.parametrize("name", NAMES)
def test_the_api_prompt_is_the_same_graph(name):
    canvas, prompt = workflow(name), load_example(name)
    nodes = {str(node["id"]): node for node in canvas["nodes"] if node["type"] != "MarkdownNote"}
    sources = {link[0]: [str(link[1]), link[2]] for link in canvas["links"]}
    assert nodes.keys() == prompt.keys()
    for key, node in nodes.items():
        inputs = prompt[key]["inputs"]
        assert node["type"] == prompt[key]["class_type"]
        wires = {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"] is not None}
        assert wires == {name: value for name, value in inputs.items() if isinstance(value, list)}
        widgets = iter(node.get("widgets_values", []))
        assert all(value in widgets for name, value in inputs.items() if name not in wires)


@pytest.mark.parametrize("name", NAMES)
def test_every_file_has_a_download_link_and_no_nodes_overlap(name):
    nodes = workflow(name)["nodes"]
    links = {model["name"]: model["url"] for node in nodes for model in node["properties"].get("models", [])}
    files = {entry["inputs"].get(key) for entry in load_example(name).values() for key in FILE_INPUTS} - {None}
    assert links.keys() == files
    assert all(url.startswith("https://huggingface.co/") and url.endswith(f"/{file}") for file, url in links.items())
    title = 30
    boxes = [(x, y - title, x + width, y + height) for x, y, width, height in (n["pos"] + n["size"] for n in nodes)]
    for i, a in enumerate(boxes):
        assert not [b for b in boxes[:i] if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]]


def test_the_demo_on_a_users_server_prints_the_path_of_its_video(cpu, capsys):
    write_start_image(cpu.base / "input")
    make_video(cpu, shrink(load_example(FIRST)))
    assert len(frames(Path(capsys.readouterr().out.splitlines()[-1]))) == SIZES["length"]


def test_the_demo_on_a_users_server_names_the_missing_file(cpu):
    demo = subprocess.run([sys.executable, ROOT / "scripts/demo", "--server", cpu.url], capture_output=True, text=True)
    assert demo.returncode == 1
    assert ".safetensors' not in" in demo.stderr
    assert "Traceback" not in demo.stderr
