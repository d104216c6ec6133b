"""Whatever the stock LoRA loader applies rightly, Fuse LoRA applies too."""

from dataclasses import replace

import pytest
import torch
from cases import cases
from random_loras import RandomLora
from safetensors.torch import load_file, save_file
from studio import fuse, mentions, quantize, stock, stock_lora

from harness import random_wan
from harness.client import PromptError
from harness.random_wan import TINY

SHAPES = {
    "t2v": random_wan.shapes(replace(TINY, channels=16)),
    "i2v_22": random_wan.shapes(TINY),
    "i2v_21": random_wan.shapes(TINY, image_layers=True),
}
# What the LoRA was made for, and the model that it is given to.
PAIRINGS = [(made_for, model) for made_for in SHAPES for model in SHAPES]


@pytest.fixture(scope="module")
def wans(models):
    for name, size in (("t2v", replace(TINY, channels=16)), ("i2v_22", TINY), ("i2v_21", TINY)):
        tensors = random_wan.model(size, 1, torch.float16, image_layers=name == "i2v_21")
        save_file(tensors, models / f"diffusion_models/plain {name}.safetensors")


@pytest.fixture(scope="module")
def lightning(models):
    return load_file(models / "loras/lightning.safetensors")


def generated(seed):
    made_for, model = PAIRINGS[seed % len(PAIRINGS)]
    strength, lora = (1.0, 0.6, 1.0, -0.4)[seed % 4], RandomLora(seed)
    return lora.file(SHAPES[made_for], with_rotations=strength == 1), lora.used, f"plain {model}", strength


@pytest.mark.parametrize("seed", cases(range(90), range(9)))
def test_a_generated_file_gives_the_stock_loaders_latents(studio, cpu, models, wans, seed):
    """Stock runs on the CPU: with dynamic VRAM, ComfyUI 0.33 fails on a pair of rank 0."""
    tensors, used, model, strength = generated(seed)
    assert {"pair", "lokr", "diff"} <= used
    save_file(tensors, path := models / f"loras/generated {seed}.safetensors")
    reference = cpu.sample([stock_lora(path.stem, strength)], model=model)
    video = studio.sample([fuse(path.stem, strength)], model=model)
    assert video.distance(reference) < 3 * studio.rounding
    assert studio.sample([], model=model).distance(reference) > 0.1
    if seed < 2:
        assert (
            studio.sample([fuse(path.stem, strength), quantize(format="int8")], model=model).distance(reference) < 0.03
        )
    path.unlink()


@pytest.mark.parametrize("way", ["pair", "lokr", "loha", "tucker", "dora", "glora", "diff", "replacement"])
def test_a_patch_embedding_for_other_channels_is_left_out_with_a_warning(cpu, models, lightning, way):
    parts = getattr(RandomLora(0), way)((256, 16, 1, 2, 2))
    other = {f"diffusion_model.patch_embedding{end}": tensor.contiguous() for end, tensor in parts.items()}
    save_file(lightning | other, models / f"loras/t2v {way}.safetensors")
    video = cpu.sample([fuse(f"t2v {way}", node="fuse")])
    assert video.distance(cpu.sample([fuse("lightning")])) == 0
    assert video.codes == ["lora_keys_skipped"] and "patch_embedding" in video.warnings("fuse")


def test_nan_counts_only_in_a_layer_that_the_model_has(cpu, models, lightning):
    for layer in ("k_img", "k"):
        broken = {f"diffusion_model.blocks.0.cross_attn.{layer}.diff_b": torch.full((256,), torch.nan)}
        save_file(lightning | broken, models / f"loras/nan in {layer}.safetensors")
    assert cpu.sample([fuse("nan in k_img")]).distance(cpu.sample([fuse("lightning")])) == 0
    with pytest.raises(PromptError, match=r"is damaged: .*cross_attn.k.diff_b holds NaN"):
        cpu.sample([fuse("nan in k")])


WRAPPED = {
    "compiled blocks": lambda key: key.replace(".cross_attn", "._orig_mod.cross_attn").replace(
        ".ffn", "._orig_mod.ffn"
    ),
    "all at once": lambda key: (
        "module._orig_mod."
        + key.replace(".self_attn", "._checkpoint_wrapped_module._fsdp_wrapped_module.self_attn").replace(
            ".lora_", "._orig_mod.lora_"
        )
    ),
    "kohya": lambda key: (
        "lora_unet__orig_mod_"
        + key.removeprefix("diffusion_model.").replace(".", "_", 3).replace("_self", "__orig_mod_self")
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_training_wrappers_name_may_stand_anywhere_in_a_key(cpu, models, lightning, name):
    save_file({WRAPPED[name](key): tensor for key, tensor in lightning.items()}, models / f"loras/{name}.safetensors")
    video = cpu.sample([fuse(name, node="fuse")])
    assert video.distance(cpu.sample([fuse("lightning")])) == 0 and "Nothing skipped" in video.text("fuse")


def test_a_file_with_each_tensor_under_two_names_is_applied_once(cpu, models, lightning):
    again = {WRAPPED["kohya"](key): tensor.clone() for key, tensor in lightning.items()}
    save_file(lightning | again, models / "loras/two names.safetensors")
    assert cpu.sample([fuse("two names")]).distance(cpu.sample([fuse("lightning")])) == 0


class Program:
    def __reduce__(self):
        return print, ("the file's code ran",)


def test_a_pickled_lora_is_read_as_tensors_alone(cpu, models, lightning):
    reference = cpu.sample([stock_lora("lightning")])
    for name, content in (("a.pt", lightning), ("b.ckpt", {"state_dict": lightning, "step": 9}), ("c.pth", Program())):
        torch.save(content, models / "loras" / name)
    for name in ("a.pt", "b.ckpt"):
        video = cpu.sample([stock("WanSprintFuseLora", lora_name=name, strength=1.0)])
        assert video.distance(reference) < cpu.rounding
    with pytest.raises(PromptError, match=r"c\.pth cannot be read as a checkpoint of plain tensors"):
        cpu.sample([stock("WanSprintFuseLora", lora_name="c.pth", strength=1.0)])
    assert "the file's code ran" not in cpu.log


@pytest.fixture(scope="module")
def for_both(models, lightning):
    """The high-noise part is lightning, and the low-noise part no_modulation."""
    low = load_file(models / "loras/no_modulation.safetensors")

    def marked(tensors, prefix):
        return {key.replace("diffusion_model.", prefix): tensor for key, tensor in tensors.items()}

    files = {
        "ai-toolkit": marked(lightning, "diffusion_model.transformer_1.")
        | marked(low, "diffusion_model.transformer_2."),
        "diffusers": marked(lightning, "transformer.") | marked(low, "transformer_2."),
        "second": marked(low, "diffusion_model.transformer_2."),
    }
    for name, tensors in files.items():
        save_file(tensors, models / f"loras/both by {name}.safetensors")


def lightx2v(name, output, strength_high=1.0):
    def step(graph, high):
        files = dict.fromkeys(("lora_high", "lora_low"), f"both by {name}.safetensors")
        inputs = {"model_high": high, "model_low": graph.load("low.safetensors"), **files}
        graph.add("WanSprintFuseLightx2v", "both", **inputs, strength_high=strength_high, strength_low=0.5)
        return ["both", output]

    return step


@pytest.mark.parametrize("name", ["ai-toolkit", "diffusers"])
def test_a_file_with_both_experts_gives_each_its_part(cpu, for_both, name):
    high, low = (cpu.sample([lightx2v(name, output)]) for output in (0, 1))
    assert high.distance(cpu.sample([stock_lora("lightning")])) < cpu.rounding
    assert low.distance(cpu.sample([stock_lora("no_modulation", 0.5)], model="low")) < cpu.rounding
    assert high.codes == []
    # The model file's name tells which expert this is.
    assert cpu.sample([fuse(f"both by {name}", 0.5)], model="low").distance(low) == 0


def test_mistakes_with_a_file_of_both_experts_are_named(cpu, for_both):
    assert mentions(cpu.sample([lightx2v("ai-toolkit", 0, 3.0)]).warnings("both"), "Wan 2.2", "1.0")
    with pytest.raises(PromptError, match=r"a part for each Wan 2\.2 expert.*Fuse Lightx2v"):
        cpu.sample([fuse("both by ai-toolkit")])
    with pytest.raises(PromptError, match="low-noise expert alone, and none for the high-noise one"):
        cpu.sample([lightx2v("second", 0)])
    assert cpu.sample([fuse("both by second")]).distance(cpu.sample([fuse("no_modulation")])) == 0
