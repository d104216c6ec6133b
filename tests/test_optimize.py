"""WanSprint Optimize on a real server."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from studio import attention, compile_, fuse, mentions, optimize, patch, quantize, stock, stock_lora

from harness.client import PromptError
from harness.graph import Graph

AUTO = [quantize(format="auto"), compile_(backend="auto")]
ENGINE_WORDS = re.compile(r"AOT|Inductor|eager|package|graph|kernel|SDPA|guard|tolerance|8-bit|node", re.IGNORECASE)


def both_experts(server, **inputs):
    graph = Graph()
    high, low = graph.load("fp16.safetensors"), graph.load("low.safetensors")
    high = graph.stock_lora(high, "lightning.safetensors", 0.5)
    node, _ = graph.optimize(high, "optimize", model_low=low, **inputs)
    low = graph.stock_lora([node, 1], "no_modulation.safetensors", 2.0)
    return server.video(server.run(server.in_stages(graph, [[node, 0], low])))


@pytest.mark.smoke
@pytest.mark.core
def test_exact_gives_stocks_result(studio):
    video = studio.sample([stock_lora("lightning"), optimize("exact")])
    assert video.distance(studio.sample([stock_lora("lightning")])) < studio.rounding
    assert video.graphs("optimize").backend == "aoti"
    assert mentions(video.text("optimize"), "Exact", "as in the file", "compiled", "exact attention")


def test_balanced_is_the_three_nodes_on_auto(studio):
    for size in [(64, 48, 9), *([] if "--cpu" in studio.flags else [(512, 512, 17)])]:
        video = studio.sample([optimize()], size=size)
        assert video.distance(studio.sample([*AUTO, attention("auto")], size=size)) == 0
        assert mentions(video.text("optimize"), "8-bit weights", "8-bit attention" if size[0] > 64 else "exact att")
        assert video.codes == []
        print(video.text("optimize"))


@pytest.mark.parametrize(
    ("node", "others", "said"),
    [
        (quantize(keep_blocks="0-2"), [AUTO[1], attention("auto")], "weights as in the file"),
        (attention("8bit"), AUTO, "8-bit attention"),
        (compile_(), [AUTO[0], attention("auto")], "node compile sets compiling"),
    ],
)
def test_a_separate_node_overrides_its_part_before_or_after(cpu, node, others, said):
    reference = cpu.sample([node, *others])
    for chain in ([node, optimize()], [optimize(), node]):
        video = cpu.sample(chain)
        assert video.distance(reference) == 0
        assert said in video.text("optimize")
    assert video.graphs(*["optimize"] * ("compiling" not in said)).backend == "aoti"


def test_two_separate_nodes_still_may_not_disagree_and_neither_may_two_of_optimize(cpu):
    with pytest.raises(PromptError, match=r"node second: .*Attention \(node attention\) with other settings"):
        cpu.sample([attention("exact"), optimize(), attention("8bit", node="second")])
    with pytest.raises(PromptError, match=r"node second: .*Optimize \(node optimize\) with other settings"):
        cpu.sample([optimize(), optimize("exact", node="second")])
    video = cpu.sample([optimize(), optimize(node="second")])
    assert video.distance(cpu.sample([optimize()])) == 0
    assert mentions(video.text("second"), "Nothing to do", "node optimize")


def test_two_experts_get_three_plain_lines_and_the_rest_is_folded_away(studio):
    video = both_experts(studio)
    report = video.report("optimize")
    summary, *loras = (line["text"] for line in report["lines"])
    assert re.fullmatch(r"At balanced quality the job took [\d.]+ s.*, and the checks on the picture held\.", summary)
    assert sorted(loras) == [
        "LoRA for high noise: lightning.safetensors at 0.5.",
        "LoRA for low noise: no_modulation.safetensors at 2.",
    ]
    assert not ENGINE_WORDS.search(summary)
    details = [line["text"] for line in report["details"]]
    assert video.text("optimize").splitlines() == [summary, *loras, *details]
    assert "Balanced: 8-bit weights, compiled, exact attention." in details
    assert any(re.fullmatch(r"[\d.]+ s a step\.", text) for text in details)
    assert any("AOTInductor" in line["text"] for line in report["details"])
    assert [(model["sampler"], model["expert"]) for model in report["models"]] == [
        ("stage 0", "high"),
        ("stage 1", "low"),
    ]


def test_it_names_the_loras_of_any_loader_by_their_content(cpu, models):
    lora = load_file(models / "loras/lightning.safetensors")
    (models / "loras/styles").mkdir(exist_ok=True)
    save_file({key: -t if "lora_up" in key else t for key, t in lora.items()}, models / "loras/styles/ink.safetensors")
    rows = stock("HarnessLoraText", text="<lora:ink:0.25> <off:lightning:1>")
    chain = [stock_lora("for_1.3b"), stock_lora("lightning", 0), fuse("lightx2v", 3), stock_lora("no_modulation", -1)]
    for order in ([*chain, rows, optimize()], [optimize(), rows, *reversed(chain)], [rows, *chain, optimize()]):
        listed = "LoRAs: lightx2v.safetensors at 3, no_modulation.safetensors at -1, styles/ink.safetensors at 0.25."
        assert listed in cpu.sample(order).text("optimize").splitlines()

    torch.save(lora, models / "loras/pickled.pt")
    pickled = stock("LoraLoaderModelOnly", lora_name="pickled.pt", strength_model=1.0)
    assert "LoRA: an unnamed LoRA at 1." in cpu.sample([pickled, optimize()]).text("optimize")


def test_a_copy_of_a_lora_keeps_its_own_name_on_each_expert(cpu, models):
    graph = Graph()
    for name in ("first", "second"):
        shutil.copy(models / "loras/lightning.safetensors", models / f"loras/{name}.safetensors")
    high, low = (graph.stock_lora(graph.load("fp16.safetensors"), f"{n}.safetensors") for n in ("first", "second"))
    graph.optimize(high, "optimize", model_low=low)
    video = cpu.video(cpu.run(cpu.in_stages(graph, [["optimize", 0], ["optimize", 1]])))
    assert mentions(video.text("optimize"), "high noise", "first") and mentions(video.text("optimize"), "low", "second")


def test_an_output_whose_input_has_no_wire_fails_only_if_it_is_used(cpu):
    for after in ([], [quantize()], [stock_lora("lightning")]):
        with pytest.raises(PromptError, match=r"output model_low of WanSprint Optimize \(node optimize\) is used"):
            cpu.sample([optimize(), lambda graph, model: ["optimize", 1], *after])
    graph = cpu.prompt([optimize()])
    graph.add("PreviewImage", images=graph.add("VAEDecode", samples=["sampler", 0], vae=["optimize", 2]))
    with pytest.raises(PromptError, match="nothing is wired to its input vae"):
        cpu.run(graph)
    graph["optimize"]["inputs"]["vae"] = graph.add("VAELoader", vae_name="tiny_vae.safetensors")
    assert "execution_success" in cpu.run(graph).events


@pytest.mark.parametrize("change", ["halve ffn", "late override"])
def test_a_fallback_has_its_code_in_one_list_and_strict_makes_it_an_error(cpu, change):
    video = cpu.sample([optimize("exact"), patch(change)])
    [warning, *_] = video.result.entry["wansprint"]["warnings"]
    assert (warning["code"], warning["fallback"], warning["node"]) == ("stock_blocks", True, "optimize")
    assert warning["text"] in video.warnings("optimize")

    result = cpu.wait(cpu.queue(cpu.prompt([optimize("exact", strict=True), patch(change)])))
    assert result.entry["status"]["status_str"] == "error"
    assert mentions(result.events["execution_error"]["exception_message"], "node optimize", "strict", "stock_blocks")
    assert result.entry["wansprint"]["warnings"][0]["code"] == "stock_blocks"
    assert cpu.sample([optimize("exact", strict=True)]).distance(cpu.sample([])) < cpu.rounding


def test_strict_leaves_a_doubtful_lora_to_the_client(cpu):
    video = cpu.sample([stock_lora("lightning"), stock_lora("lightning"), optimize(strict=True)])
    assert [(each["code"], each["fallback"]) for each in video.result.entry["wansprint"]["warnings"]] == [
        ("lora_twice", False)
    ]
