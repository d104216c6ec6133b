"""The Profile node, on a real server."""

import json
import time

import pytest
from PIL import Image
from studio import attention, compile_, executor, fuse, load, patch, quantize, through
from test_variants import need

from harness.client import PromptError
from harness.graph import Graph
from harness.random_wan import TINY


def prompt(chain, token_counts, model="fp16", **inputs):
    graph = Graph()
    link = through(chain, graph, load(graph, model))
    graph.add(
        "WanSprintProfile", "profile", model=link, token_counts=token_counts, **{"runs": 3, "warmup": 1, **inputs}
    )
    return graph


def read(studio, result):
    found = json.loads(studio.file(result.output("profile")["files"][0]).read_text())
    assert [row for row in found["cells"] + found["wholes"] if "failure" in row] == []
    return found


def test_reports_the_parts_the_real_block_and_the_step_in_every_form(studio):
    chain = [fuse("lightx2v"), quantize(), compile_(), attention("exact")]
    before = studio.sample(chain)
    graph = prompt(chain, "2, 128x64x9")
    graph.add("SaveImage", "images", images=["profile", 0], filename_prefix="charts")
    graph.add("PreviewAny", "string", source=["profile", 1])
    result = studio.run(graph)
    found = read(studio, result)
    assert json.loads(result.text("string")) == found
    assert (found["version"], found["complete"], found["grid"]["token_counts"]) == (1, True, [2, 96])

    sms, width = found["device"]["sms"], TINY.width
    parts = {row["part"]: row for row in found["parts"] if (row["tokens"], row["sms"]) == (96, sms)}
    assert parts["self-attention"]["flops"] == 4 * 96 * 96 * width
    assert parts["cross-attention"]["flops"] == 4 * 96 * 512 * width
    assert parts["feed-forward up"]["flops"] == 2 * 96 * width * TINY.feed_forward
    assert sum(row["share"] for row in parts.values()) == pytest.approx(1)
    assert len(found["operations"]) < sum(len(entry["nodes"]) for entry in found["operations"]) / 2
    assert not {"t", "select", "flatten", "unflatten"} & {entry["op"] for entry in found["operations"]}
    real = next(row for row in found["wholes"] if row["tokens"] == 96)
    assert real["step_s"] == pytest.approx(real["median_ms"] * TINY.blocks / 1000)
    assert "128×64×9: the real block takes" in result.text("profile")
    assert ("Profiled on the CPU" if sms is None else "(asked for") in result.text("profile")
    assert "AOTInductor" in result.text("compile")
    assert "feed-forward up   " in studio.log

    _, *charts = result.output("profile")["files"]
    assert len(charts) == 1 + -(-len(found["operations"]) // 12)
    for chart, image in zip(charts, result.output("images")["images"], strict=True):
        assert Image.open(studio.file(chart)).convert("RGB").tobytes() == Image.open(studio.file(image)).tobytes()
    assert studio.sample(chain).distance(before) == 0


@pytest.mark.parametrize("model", ["fp8_scaled", "wan21"])
def test_takes_a_stock_model_and_leaves_it_as_it_was(studio, model):
    before = studio.sample([], model=model)
    result = studio.run(prompt([], "64", model))
    parts = {row["part"]: row for row in read(studio, result)["parts"]}
    assert parts["feed-forward up"]["flops"] == 2 * 64 * TINY.width * TINY.feed_forward
    assert ("image attention" in parts) == (model == "wan21")
    assert "runs on stock code" in result.text("profile")
    assert studio.sample([], model=model).distance(before) == 0


def test_takes_a_model_with_other_nodes_patches(studio):
    chain = [quantize(), executor("streams"), patch("halve attention")]
    result = studio.run(prompt(chain, "64"))
    assert read(studio, result)["complete"]
    assert "attention runs on stock code" in result.text("executor")


def test_causal_wan_is_refused_by_both_graph_nodes(cpu, variants):
    need(cpu, variants, "causal", "SamplerARVideo")
    for graph in (prompt([], "64", "causal"), cpu.prompt([executor("raw")], "causal")):
        with pytest.raises(PromptError, match=r"no graph for .* CausalWanAttentionBlock"):
            cpu.run(graph)


def test_a_size_counts_the_5b_models_larger_patches(cpu):
    assert read(cpu, cpu.run(prompt([], "128x64x9", "tiny_ti2v")))["grid"]["token_counts"] == [24]


def test_a_cancelled_profile_keeps_its_results_and_resumes(studio):
    graph = prompt([], "333", runs=10_000, seconds_per_cell=0.1, sm_counts="50%")
    earlier = set(studio.base.glob("output/*/*/profile.json"))
    prompt_id, kept = studio.queue(graph), {"cells": []}
    while len(kept["cells"]) < 3:
        assert not studio.request(f"/history/{prompt_id}")
        time.sleep(0.02)
        for path in set(studio.base.glob("output/*/*/profile.json")) - earlier:
            kept = json.loads(path.read_text())
    studio.request("/interrupt", {})
    assert "execution_interrupted" in studio.wait(prompt_id).events
    kept = json.loads(path.read_text())
    result = studio.run(graph)
    found = read(studio, result)
    assert (kept["complete"], studio.file(result.output("profile")["files"][0])) == (False, path)
    assert f"Resumed with {len(kept['cells']) + 1}" in result.text("profile")
    assert all(old["median_ms"] == new["median_ms"] for old, new in zip(kept["cells"], found["cells"], strict=False))


def test_bad_input_is_refused_before_any_file(cpu):
    before = list(cpu.base.glob("output/*/*"))
    with pytest.raises(PromptError, match="node profile: token_counts: '9999999' is 9999999 tokens"):
        cpu.run(prompt([], "64, 9999999"))
    with pytest.raises(PromptError, match="node profile: sm_counts: 'some'"):
        cpu.run(prompt([], "64", sm_counts="some"))
    assert list(cpu.base.glob("output/*/*")) == before
