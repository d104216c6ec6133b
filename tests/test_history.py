"""What API clients find in `/history`."""

import pytest
from studio import attention, beside_8_bits, compile_, eager, fuse, mentions, patch, quantize

from harness.graph import Graph
from harness.random_wan import TINY


def test_has_each_nodes_lines_the_steps_and_the_time_of_every_node(studio):
    chain = [fuse("lightx2v", node="fuse"), quantize(), compile_(), attention("exact")]
    studio.sample(chain)
    result = studio.sample(chain, steps=3).result
    job = result.entry["wansprint"]
    for node, report in job["nodes"].items():
        assert "\n".join(line["text"] for line in report["lines"]) == result.text(node)
        assert {line["level"] for line in report["lines"]} <= {"result", "info", "detail"}
    weights = TINY.blocks * (8 * TINY.width**2 + 2 * TINY.width * TINY.feed_forward)
    scales = 4 * TINY.blocks * (9 * TINY.width + TINY.feed_forward)
    assert f"saves {(weights - scales - beside_8_bits(TINY)) / 2**20:.1f} MiB" in result.text("quantize")

    [sampler], times = job["nodes"]["attention"]["samplers"], {row["node"]: row for row in job["times"]}
    assert (sampler["node"], len(sampler["steps_s"])) == ("sampler", 3)
    assert "s a step in node sampler" in result.text("attention")
    assert times.keys() == result.entry["prompt"][2].keys()
    assert {node for node, row in times.items() if not row["cached"]} == {"sampler", "saved"}
    assert sum(sampler["steps_s"]) < times["sampler"]["seconds"] < job["seconds"]


def test_a_fallback_is_a_warning_and_a_failure_an_error(cpu):
    lines = cpu.sample([compile_(), patch("halve ffn")]).result.entry["wansprint"]["nodes"]["compile"]["lines"]
    assert [line["level"] for line in lines if "stock code" in line["text"]] == ["warning"]
    prompt = cpu.prompt(
        [lambda graph, model: graph.add("WanSprintExecutor", "x", model=model, mode="staged", plan_json='["a"]')]
    )
    job = cpu.wait(cpu.queue(prompt)).entry["wansprint"]
    assert job["nodes"]["x"]["lines"][-1]["level"] == "error"
    assert job["times"][-1]["node"] == "sampler"


def test_a_node_that_fails_has_the_cause_as_its_only_line_and_the_job_says_so(cpu):
    job = cpu.wait(cpu.queue(cpu.prompt([fuse("lightx2v", node="fuse"), quantize(keep_blocks="99")]))).entry[
        "wansprint"
    ]
    [line] = job["nodes"]["quantize"]["lines"]
    assert line["level"] == "error" and "'99' is not among" in line["text"]
    assert (job["outcome"], job["error"]) == ("error", {"node": "quantize", "text": line["text"]})
    assert cpu.wait(cpu.queue(cpu.prompt([quantize(), patch("cancel")]))).entry["wansprint"]["outcome"] == "cancelled"


@pytest.mark.core
def test_what_a_cached_sampler_said_still_holds_and_is_marked(cpu):
    graph = Graph()
    files = {"lora_high": "lightning.safetensors", "lora_low": "lightx2v.safetensors"}
    experts = {"model_high": graph.load("fp16.safetensors"), "model_low": graph.load("fp8_scaled.safetensors")}
    graph.add("WanSprintFuseLightx2v", "fuse", **experts, **files, strength_high=3.0, strength_low=1.0)
    cpu.in_stages(graph, [patch("halve ffn")(graph, eager("high")(graph, ["fuse", 0])), ["fuse", 1]])
    first = cpu.run(graph).entry["wansprint"]
    assert [warning["code"] for warning in first["warnings"]] == ["lora_too_strong", "stock_blocks"]

    graph["stage 1"]["inputs"]["noise_seed"] += 1
    second = cpu.run(graph).entry["wansprint"]
    assert second["warnings"] == first["warnings"]
    cached = {line["text"][:10]: line["cached"] for line in second["nodes"]["fuse"]["lines"]}
    assert (cached["High noise"], cached["Low noise:"]) == (True, False)
    assert "samplers" not in second["nodes"]["high"]

    graph["fuse"]["inputs"]["strength_high"] = 1.0
    graph["stage 0"]["inputs"]["model"] = ["fuse", 0]
    assert cpu.run(graph).entry["wansprint"]["warnings"] == []


def test_a_prompt_without_our_nodes_is_left_alone(cpu):
    assert "wansprint" not in cpu.sample([]).result.entry


@pytest.mark.parametrize(("fault", "has_text"), [("break the history", False), ("break the times", True)])
def test_a_fault_of_ours_at_a_prompts_end_costs_that_feature_and_not_the_queue(cpu, fault, has_text):
    logged = len(cpu.log)
    video = cpu.sample([quantize(), patch(fault)])
    assert ("quantize" in video.result.entry["outputs"]) == has_text
    assert mentions(cpu.log[logged:], "is off", "here")
    after = cpu.sample([quantize()])
    assert after.distance(video) == 0
    assert after.result.entry["wansprint"]["times"]
