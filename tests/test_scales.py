"""Model files whose scales ComfyUI's loader drops, as LightX2V's, in the nodes and in `bake`."""

import pytest
import torch
from cases import cases
from safetensors.torch import load_file, save_file
from studio import compile_, fuse, loader, mentions, quantize, stock_lora, through

from harness.client import PromptError
from harness.formats import unmarked
from harness.graph import Graph

E4M3 = torch.float8_e4m3fn
# The codes' dtype, the scales' shape, the key of a scale, and the loader's weight_dtype.
KINDS = {
    "FP8": (E4M3, (-1, 1), "weight_scale", "default"),
    "INT8": (torch.int8, (-1, 1), "weight_scale", "default"),
    "INT8 loaded as FP8": (torch.int8, (-1,), "weight_scale", "fp8_e4m3fn"),
    "FP8 with one scale": (E4M3, (), "scale_weight", "default"),
}


def write(models, kind, name=None):
    """Also what it stands for, as `true <kind>`. Gives its loader."""
    *layout, weight_dtype = KINDS[kind]
    stored, true = unmarked(load_file(models / "diffusion_models/fp16.safetensors"), *layout)
    save_file(stored, models / f"diffusion_models/{name or kind}.safetensors")
    save_file(true, models / f"diffusion_models/true {kind}.safetensors")
    return loader("UNETLoader", unet_name=f"{name or kind}.safetensors", weight_dtype=weight_dtype)


def saved(studio, models, model, chain, name):
    graph = Graph()
    graph.add("WanSprintSave", "save", model=through(chain, graph, model(graph)), filename_prefix="true")
    studio.file(studio.run(graph).output("save")["files"][0]).replace(models / f"diffusion_models/{name}.safetensors")
    return studio.sample([], model=name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_with_scales_and_no_marker_gives_its_true_weights(studio, models, kind):
    model, exact = write(models, kind), 0.03 if "one scale" in kind else 4 * studio.rounding
    reference = studio.sample([stock_lora("lightning")], model=f"true {kind}")
    assert not studio.sample([stock_lora("lightning")], model=model).distance(reference) < 0.3
    video = studio.sample([fuse("lightning", node="fuse")], model=model)
    assert video.distance(reference) < exact
    assert mentions(video.text("fuse"), "drops this file's scales")
    for format, limit in (("int8", 0.015), ("fp8", 0.06)):
        chain = [stock_lora("lightning"), quantize(format=format), compile_()]
        assert studio.sample(chain, model=model).distance(reference) < limit
    plain = studio.sample([], model=f"true {kind}")
    assert saved(studio, models, model, [], f"saved {kind}").distance(plain) < max(exact, 1e-3)


@pytest.mark.parametrize("kind", cases(KINDS.keys(), ["FP8", "INT8"]))
def test_bake_gives_its_true_weights(wansprint, cpu, models, kind):
    write(models, kind, f"to bake {kind}")
    reference, folder = cpu.sample([stock_lora("lightning")], model=f"true {kind}"), models / "diffusion_models"
    for quantized, limit in (("none", 0.03 if "one scale" in kind else 1e-3), ("fp8", 0.04)):
        flags = ["--lora", models / "loras/lightning.safetensors", "--quantize", quantized]
        output = folder / f"baked {kind} as {quantized}.safetensors"
        wansprint("bake", folder / f"to bake {kind}.safetensors", *flags, "-o", output)
        assert cpu.sample([], model=output.stem).distance(reference) < limit


def test_codes_whose_scales_cannot_be_reached_are_refused(wansprint, cpu, models):
    folder, lost = models / "diffusion_models", r"8-bit codes without their scales in .*blocks\.0\."
    model = write(models, "FP8", "gone")

    def merged(graph, link):
        return graph.add("ModelMergeSimple", model1=graph.load("low.safetensors"), model2=link, ratio=0.5)

    with pytest.raises(PromptError, match=f"A model in this merge has {lost}"):
        cpu.sample([merged, quantize()], model=model)
    # The way out that the message names.
    reference = cpu.sample([merged], model="true FP8")
    assert cpu.sample([fuse("lightning", 0.0), merged], model=model).distance(reference) < 4 * cpu.rounding

    codes = {name: tensor for name, tensor in load_file(folder / "gone.safetensors").items() if "scale" not in name}
    save_file(codes, folder / "only codes.safetensors")
    with pytest.raises(PromptError, match=lost):
        cpu.sample([quantize()], model="only codes")
    assert "without their scales" in wansprint("bake", folder / "only codes.safetensors", status=1)["error"]


def test_a_file_that_was_replaced_since_it_was_loaded_is_refused(cpu, models):
    model = write(models, "FP8", "replaced")
    cpu.sample([], model=model)
    other, _ = unmarked(load_file(models / "diffusion_models/low.safetensors"), *KINDS["FP8"][:3])
    (path := models / "diffusion_models/replaced.safetensors").unlink()
    save_file(other, path)
    with pytest.raises(PromptError, match=r"without their scales.*changed since it was loaded"):
        cpu.sample([quantize()], model=model)


@pytest.mark.parametrize("has_marker", [False, True], ids=["plain", "with scaled_fp8"])
def test_musubis_scales_for_each_64_columns_give_the_true_weights(wansprint, studio, models, has_marker):
    folder, name = models / "diffusion_models", f"musubi {has_marker}"
    stored, true = load_file(folder / "fp16.safetensors"), load_file(folder / "fp16.safetensors")
    for key in [key for key, tensor in stored.items() if key.startswith("blocks") and tensor.ndim == 2]:
        runs = stored[key].float().unflatten(1, (-1, 64))
        scales = stored[key.removesuffix("weight") + "scale_weight"] = runs.abs().amax(2, keepdim=True) / 448
        codes = (runs / scales).to(E4M3)
        stored[key], true[key] = codes.flatten(1), (codes.float() * scales).flatten(1)
    stored |= {"scaled_fp8": torch.zeros(0, dtype=E4M3)} if has_marker else {}
    save_file(stored, folder / f"{name}.safetensors")
    save_file(true, folder / f"true {name}.safetensors")
    reference = studio.sample([stock_lora("lightning")], model=f"true {name}")
    assert studio.sample([fuse("lightning")], model=name).distance(reference) < 4 * studio.rounding
    assert studio.sample([fuse("lightning"), quantize(format="int8")], model=name).distance(reference) < 0.015
    flags = ["--lora", models / "loras/lightning.safetensors", "--quantize", "none"]
    output = folder / f"baked {name} {len(studio.flags)}.safetensors"
    wansprint("bake", folder / f"{name}.safetensors", *flags, "-o", output)
    assert studio.sample([], model=output.stem).distance(reference) < max(1e-3, 4 * studio.rounding)


def test_scales_by_square_blocks_are_refused_and_not_sent_to_the_save_node(wansprint, cpu, models):
    stored, _ = unmarked(load_file(models / "diffusion_models/fp16.safetensors"), *KINDS["FP8"][:3])
    stored["blocks.1.ffn.0.weight_scale"] = torch.ones(4, 2)
    save_file(stored, path := models / "diffusion_models/by block.safetensors")
    cause = "blocks.1.ffn.0.weight in a format that WanSprint cannot decode"
    assert cause in wansprint("bake", path, status=1)["error"]
    with pytest.raises(PromptError, match=cause):
        cpu.sample([quantize()], model="by block")
