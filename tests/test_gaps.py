"""What would stand between a job's stages: loading, a change of LoRAs, and the first compile."""

import time

import pytest
from safetensors.torch import load_file, save_file
from studio import fuse, mentions, optimize, patch, quantize, stock_lora
from test_faults import have_ended, is_build, soon

from harness.client import PromptError
from harness.graph import Graph
from harness.small_wan import files as small_wan


@pytest.fixture(scope="module", autouse=True)
def lora_of_one_layer(models):
    tensors = load_file(models / "loras/lightning.safetensors")
    one = {name: tensor for name, tensor in tensors.items() if "blocks.1.ffn.0" in name}
    save_file(one, models / "loras/one_layer.safetensors")


def afresh(studio, chain, **settings):
    studio.forget()
    return studio.sample(chain, **settings)


@pytest.mark.parametrize("more", [[], [patch("half the memory")]], ids=["whole", "streamed in part"])
def test_blocks_that_arrive_in_the_first_step_give_the_bits_of_loaded_ones(studio, more):
    chain = [fuse("lightx2v"), quantize(format="int8")]
    first = afresh(studio, [*chain, *more])
    assert mentions(first.text("quantize"), "Loaded", "during the first step")
    assert studio.sample([*chain, *more]).distance(first) == 0

    studio.forget()
    graph = studio.prompt(chain)
    del graph["saved"]
    graph.add("HarnessLoadedBytes", model=["quantize", 0])
    assert "first step" not in studio.run(graph).text("quantize")
    loaded = studio.sample(chain)
    assert "Loaded" not in loaded.text("quantize")
    assert loaded.distance(first) == 0


@pytest.mark.parametrize("model", ["fp16", "fp8_scaled"])
def test_a_change_of_loras_converts_only_their_layers_and_gives_a_fresh_loads_bits(studio, model):
    def chain(strength):
        loras = [stock_lora("one_layer", strength), stock_lora("lightx2v")]
        return [quantize(), *loras] if model == "fp16" else [*loras, quantize()]

    before = afresh(studio, chain(1.0), model=model)
    after = studio.sample(chain(-1.0), model=model)
    assert mentions(after.text("quantize"), "LoRAs have changed in 1 of")
    assert "Loaded" not in after.text("quantize")
    without = studio.sample([quantize()], model=model)
    assert min(after.distance(before), without.distance(after)) > 0.005
    assert studio.sample(chain(1.0), model=model).distance(before) == 0
    assert afresh(studio, chain(-1.0), model=model).distance(after) == 0
    assert afresh(studio, [quantize()], model=model).distance(without) == 0


def test_another_format_is_loaded_anew(studio):
    afresh(studio, [quantize(format="fp8")])
    after = studio.sample([quantize(format="int8")])
    assert "Loaded" in after.text("quantize")
    assert after.distance(afresh(studio, [quantize(format="int8")])) == 0


def test_a_first_step_that_fails_half_way_leaves_no_layer_with_the_old_loras(studio):
    expected = afresh(studio, [fuse("lightx2v", 0.5), quantize()])
    afresh(studio, [fuse("lightx2v"), quantize()])
    with pytest.raises(PromptError, match="memory"):
        studio.sample([fuse("lightning"), quantize(), patch("out of memory")])
    assert studio.sample([fuse("lightx2v", 0.5), quantize()]).distance(expected) == 0
    assert "memory leak" not in studio.log


def test_a_lora_change_before_optimize_leaves_the_other_expert_loaded(cpu):
    def run(strength):
        graph = Graph()
        high = stock_lora("one_layer", strength)(graph, graph.load("fp16.safetensors"))
        optimize(model_low=stock_lora("lightning")(graph, graph.load("low.safetensors")))(graph, high)
        lines = cpu.run(cpu.in_stages(graph, [["optimize", 0], ["optimize", 1]])).entry["wansprint"]["nodes"][
            "optimize"
        ]
        return [line["text"] for line in lines["details"] if "Loaded" in line["text"] or "changed" in line["text"]]

    run(1.0)
    [said] = run(0.5)
    assert "changed in 1 of" in said


def test_a_model_whose_loader_runs_again_is_not_kept(cpu):
    cpu.sample([quantize()], model="low")
    cpu.sample([quantize()], model="bf16")
    assert "Loaded" in cpu.sample([fuse("one_layer"), quantize()], model="low").text("quantize")


def with_a_slow_node(cpu):
    cpu.forget()
    graph = cpu.prompt([optimize()], model="new_patch_embed")
    # A slow stand-in for the text encoder.
    vae = graph.add("WanSprintVAE", vae=graph.add("VAELoader", vae_name=small_wan.VAE))
    latent = graph.add("EmptyHunyuanLatentVideo", width=512, height=512, length=1001, batch_size=1)
    frames = graph.add("VAEDecode", samples=latent, vae=vae)
    graph["sampler"]["inputs"]["latent_image"] = graph.add("VAEEncode", pixels=frames, vae=vae)
    return graph


def add_a_stock_sampler(graph):
    stock = graph.sampler(["loader", 0], graph.random_inputs((32, 32, 1)), range(1), 1, 0)
    graph.add("SaveLatent", samples=stock, filename_prefix="latents")


def take_the_sampler_out(graph):
    slow = graph["sampler"]["inputs"]["latent_image"]
    graph["sampler"] = {"class_type": "LatentMultiply", "inputs": {"multiplier": 1, "samples": slow}}
    graph.add("WanSprintDoctor", model=["optimize", 0])


@pytest.mark.parametrize("change", [add_a_stock_sampler, take_the_sampler_out])
def test_nothing_is_compiled_beside_a_stock_sampler_or_for_none(cpu, change):
    graph = with_a_slow_node(cpu)
    change(graph)
    prompt = cpu.queue(graph)
    time.sleep(2)
    children = cpu.process.children()
    cpu.request("/interrupt", {})
    assert "optimize" in [row["node"] for row in cpu.wait(prompt).entry["wansprint"]["times"]]
    assert not children


@pytest.mark.compiles
def test_compiling_starts_before_the_other_nodes_and_ends_with_a_cancelled_prompt(cpu, cache):
    before = set(cache.iterdir())
    prompt = cpu.queue(with_a_slow_node(cpu))
    children = soon(lambda: [child for child in cpu.process.children() if is_build(child)])
    cpu.request("/interrupt", {})
    ran = [row["node"] for row in cpu.wait(prompt).entry["wansprint"]["times"]]
    assert "optimize" in ran
    assert "sampler" not in ran
    assert have_ended(children)
    assert not [path for path in set(cache.iterdir()) - before if path.name.startswith("patch_embed")]
