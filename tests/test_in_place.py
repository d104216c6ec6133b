"""Changes to the loader's own module, and loaders with layers of their own. Each keeps its effect or stops the job."""

import itertools
import shutil

import pytest
from safetensors.torch import load_file, save_file
from studio import eager, fuse, loader, mentions, optimize, patch, quantize, stock
from test_checkpoints import FORMATS

from harness.client import PromptError
from harness.graph import Graph

pytestmark = pytest.mark.core

COPIES = itertools.count()


@pytest.fixture
def own_model(models):
    """A file that no other test loads, since a change in place stays in the loaded model."""
    name = f"changed in place {next(COPIES)}"
    path = shutil.copy(models / "diffusion_models/fp16.safetensors", models / f"diffusion_models/{name}.safetensors")
    yield name
    path.unlink()


def scaled(factor, layer="blocks.1.ffn.2"):
    return stock("HarnessScaleInPlace", layer=layer, factor=factor)


@pytest.mark.parametrize("layer", ["blocks.1.ffn.2", "patch_embedding"])
def test_a_weight_that_is_scaled_in_place_is_converted_again_only_when_that_node_has_run(cpu, own_model, layer):
    def sample(factor, *ours):
        return cpu.sample([scaled(factor, layer), *ours], model=own_model)

    ours = quantize(format="int8")
    first, second, unchanged = sample(1.0, ours), sample(4.0, ours), sample(4.0, ours)
    assert first.distance(sample(1.0)) < 0.015
    assert second.distance(sample(4.0)) < 0.015 < second.distance(first) / 4
    assert unchanged.distance(second) == 0
    assert "Loaded" in second.text("quantize") and "Loaded" not in unchanged.text("quantize")


@pytest.mark.parametrize("layer", ["blocks.1.ffn.2", "blocks.0.norm3"])
def test_a_write_after_our_nodes_is_refused_also_once_the_model_is_loaded(cpu, layer):
    cpu.sample([eager()])
    with pytest.raises(PromptError, match=f"writes into the weight {layer}.weight.*before WanSprint's nodes"):
        cpu.sample([eager(), scaled(2.0, layer)])


def test_a_write_into_a_slice_while_sampling_is_refused_and_one_into_a_norm_keeps_its_effect(studio):
    plain = studio.sample([eager()])
    for chain in ([patch("write a slice"), eager()], [eager(), patch("write a slice")]):
        with pytest.raises(PromptError, match=r"writes into the weight blocks.1.ffn.2.weight.*while sampling"):
            studio.sample(chain)
    assert studio.sample([eager()]).distance(plain) == 0
    if "--cpu" in studio.flags:
        reference = studio.sample([patch("write a norm")])
        assert studio.sample([eager(), patch("write a norm")]).distance(reference) < studio.rounding
        assert plain.distance(reference) > 0.01


@pytest.mark.parametrize("change", ["hook", "forward", "eps", "module"])
def test_a_change_to_the_loaders_layers_stops_the_job_and_works_after_our_nodes(cpu, own_model, change):
    step, plain = stock("HarnessChangeInPlace", change=change), cpu.sample([])
    after = cpu.sample([eager(), step], model=own_model)
    cpu.forget()
    reference = cpu.sample([step], model=own_model)
    assert after.distance(reference) < cpu.rounding < plain.distance(reference) / 1000
    with pytest.raises(PromptError, match=r"loader's own layers, such as diffusion_model.blocks.1.*after WanSprint's"):
        cpu.sample([step, eager()], model=own_model)


def test_a_change_that_a_wrapper_makes_while_sampling_stops_the_job_too(studio):
    step = patch("hook the loader's layer")
    assert studio.sample([eager(), step]).distance(studio.sample([step])) < 4 * studio.rounding
    with pytest.raises(PromptError, match=r"original layers. Put that node after.*HarnessPatch #"):
        studio.sample([step, eager()])
    with pytest.raises(PromptError, match=r"node sampler: .*loader's own layers, such as .*blocks.1.ffn.2"):
        studio.sample([patch("hook the loader's layer by a weak reference"), eager()])


@pytest.mark.parametrize(
    ("layers", "file"),
    [("HoldsCodes", "INT8 ConvRot"), ("HoldsCodes", "fp32"), ("AddsLora", "fp32")],
    ids=["a rotated file", "quantizing as it loads", "a LoRA in the forward"],
)
def test_a_loader_with_layers_of_its_own_is_refused(cpu, models, layers, file):
    if "INT8" in file and cpu.comfyui_version < (0, 30):
        pytest.skip("this ComfyUI is older than that format")
    tensors, metadata = FORMATS[file][0](load_file(models / "diffusion_models/fp16.safetensors"))
    save_file(tensors, models / f"diffusion_models/for {layers} {file}.safetensors", metadata)
    model = loader("HarnessLoadWithOwnLayers", unet_name=f"for {layers} {file}.safetensors", layers=layers)
    for ours in (optimize(), fuse("lightning")):
        with pytest.raises(PromptError, match=f"layers of its own .* is {layers}.*ComfyUI's own loader"):
            cpu.sample([ours], model=model)


def test_a_patch_of_the_class_works_after_our_nodes_and_leaves_the_loader_usable(studio):
    plain, reference = studio.sample([eager()]), studio.sample([patch("another class")])
    assert plain.distance(reference) > 0.05
    with pytest.raises(PromptError, match=r"diffusion_model.__class__ .* after WanSprint's nodes"):
        studio.sample([patch("another class"), eager()])
    assert studio.sample([eager("new node")]).distance(plain) == 0
    assert studio.sample([eager(), patch("another class")]).distance(reference) < 4 * studio.rounding
    assert studio.sample([eager()]).distance(plain) == 0


def test_train_lora_is_told_to_take_the_loaders_model(cpu):
    graph = Graph()
    [schema] = cpu.request("/object_info/TrainLoraNode").values()
    settings = {
        name: options.get("default", options.get("options", [None])[0])
        for name, (_, options) in schema["input"]["required"].items()
    }
    positive, _, latents = graph.random_inputs((32, 32, 1))
    model = eager()(graph, graph.load("fp16.safetensors"))
    settings |= {"model": model, "latents": latents, "positive": positive, "steps": 1}
    graph.add("PreviewAny", source=graph.add("TrainLoraNode", "train", **settings))
    with pytest.raises(PromptError, match=r"node train: .*Train LoRA.*Wire that node to the loader"):
        cpu.run(graph)


def test_distorchs_allocation_is_said_to_be_unused(cpu):
    model = loader("HarnessUNETLoaderDisTorch2", unet_name="fp16.safetensors", virtual_vram_gb=4.0)
    video = cpu.sample([eager()], model=model)
    assert video.distance(cpu.sample([eager()])) == 0
    assert video.codes == ["input_not_used"]
    assert mentions(video.warnings("compile"), "DisTorch", "not needed", "streams")
