"""`wansprint generate` on ComfyUI's single files, against a real server with the official workflows' nodes."""

import ctypes
import io
import json
import math
import platform
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from clips import UNCOMPILED, clips_in, distance, frames_of, single_files, write_image
from PIL import Image
from safetensors.torch import load_file, save_file
from studio import mentions
from test_checkpoints import FORMATS

from harness import random_wan
from harness.formats import KITCHEN_LAYOUTS, by_kitchen, in_comfy_format, unmarked, write_gguf
from harness.graph import Graph
from wansprint.batch import worker
from wansprint.batch.record import Record
from wansprint.native import memory
from wansprint.util.video import comment_of, encode_video, read_image
from wansprint.weights.store import WeightStore

PROMPT = "a (slow:1.4) camera ((moves) through) \\(soft\\) light, (as in: 日本"
NEGATIVE = "(morning)"
SMALL = ["--size", "64x32", "--frames", "9", "--seed", "7"]
TEXTS = ["--prompt", PROMPT, "--negative-prompt", NEGATIVE]


@pytest.fixture
def generate(wansprint, monkeypatch):
    """Runs the command, and returns the frames as they were before H.264 rounded them."""
    made = []

    def encode(frames, *args):
        made.append(np.stack(frames).astype(float))
        encode_video(frames, *args)

    def run(*flags):
        run.result = wansprint("generate", *flags)
        return made[-1]

    monkeypatch.setattr(worker, "encode_video", encode)
    return run


def on(studio):
    return ["--device", "cpu"] if "--cpu" in studio.flags else []


def rounding(studio):
    """Gives the mean levels of 255 that two right videos may be apart."""
    return 0.02 if "--cpu" in studio.flags else 1.5


def on_canvas(studio, task, stages, steps, shift, sampler="euler", images=(), loras=None, quality=None, **files):
    """Runs an official workflow. Each of `stages` has the step at which it ends, and its cfg."""
    graph = Graph()
    names = ["tiny_ti2v"] if task == "ti2v" else [f"tiny_{task}_high", f"tiny_{task}_low"]
    models = [graph.load(f"{name}.safetensors") for name in files.get("experts", names)]
    encoder = files.get("encoder", "tiny_umt5.safetensors")
    clip = graph.add("HarnessTinyTextEncoder", clip_name=encoder, type="wan", device="default")
    if task == "ti2v":
        vae = graph.add("HarnessTinyVae", vae_name="tiny_vae_22.safetensors")
    else:
        vae = graph.add("VAELoader", vae_name="tiny_vae.safetensors")
    if quality:
        node, _ = graph.optimize(models[0], quality=quality, model_low=models[1], vae=vae, clip=clip)
        *models, vae, clip = ([node, output] for output in range(4))
    positive, negative = (graph.add("CLIPTextEncode", clip=clip, text=text) for text in (PROMPT, NEGATIVE))
    inputs = {"width": 64, "height": 32, "length": 9, "batch_size": 1}
    for name, path in zip(("start_image", "end_image"), images, strict=False):
        shutil.copy(path, studio.base / "input")
        inputs[name] = graph.add("LoadImage", image=path.name)
    if task == "i2v":
        kind = "WanFirstLastFrameToVideo" if len(images) == 2 else "WanImageToVideo"
        node, _ = graph.add(kind, positive=positive, negative=negative, vae=vae, **inputs)
        positive, negative, latent = ([node, output] for output in range(3))
    elif task == "ti2v":
        latent = graph.add("Wan22ImageToVideoLatent", vae=vae, **inputs)
    else:
        latent = graph.add("EmptyHunyuanLatentVideo", **inputs)
    start = 0
    for model, (end, cfg), lora in zip(models, stages, loras or [None] * len(models), strict=True):
        model = graph.fuse(model, *lora) if lora and quality else graph.stock_lora(model, *lora) if lora else model
        model = graph.add("ModelSamplingSD3", model=model, shift=shift)
        latent = graph.sampler(model, (positive, negative, latent), range(start, end), steps, 7, cfg, None, sampler)
        start = end
    frames = graph.add("VAEDecode", samples=latent, vae=vae)
    graph.add("HarnessSaveFrames", "saved", images=frames)
    [path] = studio.run(graph).output("saved")["path"]
    return (load_file(path)["frames"] * 255).round().double().numpy()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return write_image(folder / "first (é).png", 0), write_image(folder / "last.png", 1, (150, 41))


@pytest.fixture(scope="module")
def fp16_experts(models):
    """Stock rounds a LoRA into an FP8 file's codes, and on a card the activations too. These files avoid both."""
    for seed, name in enumerate(("t2v_a", "t2v_b")):
        tensors = random_wan.model(replace(random_wan.TINY, channels=16), seed, torch.float16)
        save_file(tensors, models / f"diffusion_models/{name}.safetensors")
    return {"t2v": ("t2v_a", "t2v_b"), "i2v": ("fp16", "low")}


@pytest.mark.core
def test_the_defaults_are_the_official_workflows(generate, studio, models, fp16_experts):
    experts = fp16_experts["t2v"]
    ours = generate(*single_files(models, "t2v", *experts), *SMALL, *TEXTS, *UNCOMPILED, *on(studio))
    assert (generate.result["steps"], generate.result["cfg"], generate.result["notes"]) == (20, 3.5, [])
    assert distance(ours, on_canvas(studio, "t2v", [(10, 3.5), (20, 3.5)], 20, 5.0, experts=experts)) < rounding(studio)
    other = on_canvas(studio, "t2v", [(9, 3.5), (20, 3.5)], 20, 5.0, experts=experts)
    assert distance(ours, other) > 0.3


@pytest.mark.parametrize("count", [1, 2])
def test_lightx2v_takes_4_steps_at_cfg_1_from_one_image_or_two(generate, studio, models, fp16_experts, images, count):
    lora = "no_modulation.safetensors"
    shutil.copy(models / "loras" / lora, "lightx2v_I2V.safetensors")
    flags = ["--image", images[0], *["--last-image", images[1]] * (count - 1), "--lora", "lightx2v_I2V.safetensors:3,1"]
    experts = fp16_experts["i2v"]
    ours = generate(*single_files(models, "i2v", *experts), *SMALL, *TEXTS, *flags, *UNCOMPILED, *on(studio))
    assert mentions(generate.result["notes"][0], "lightx2v_I2V", 4, "cfg 1")
    assert generate.result["report"]["loras"]["transformer_2"] == [["lightx2v_I2V.safetensors", 1.0]]
    studio.forget()  # On a card, stock ComfyUI 0.33 gives another video when it uses this LoRA a second time.
    settings = {"images": images[:count], "loras": [(lora, 3.0), (lora, 1.0)], "experts": experts}
    assert distance(ours, on_canvas(studio, "i2v", [(2, 1.0), (4, 1.0)], 4, 5.0, **settings)) < rounding(studio)


@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
def test_each_expert_has_its_own_cfg_and_steps(generate, studio, models, fp16_experts, sampler):
    experts = fp16_experts["t2v"]
    flags = ["--steps", "7", "--switch-step", "2", "--cfg", "3", "--cfg-low", "1", "--shift", "8", "--sampler", sampler]
    ours = generate(*single_files(models, "t2v", *experts), *SMALL, *TEXTS, *flags, *UNCOMPILED, *on(studio))
    theirs = on_canvas(studio, "t2v", [(2, 3.0), (7, 1.0)], 7, 8.0, sampler, experts=experts)
    assert distance(ours, theirs) < rounding(studio)


@pytest.mark.parametrize("count", [0, 1])
def test_the_5b_model_runs_on_uni_pc_with_and_without_an_image(generate, studio, models, images, count):
    flags = ["--image", images[0]] * count
    ours = generate(*single_files(models, "ti2v"), *SMALL, *TEXTS, *flags, *UNCOMPILED, *on(studio))
    assert generate.result["fps"] == 24
    # ComfyUI solves for UniPC's weights in fp32, which loses most digits in the short first steps of this schedule.
    assert distance(ours, on_canvas(studio, "ti2v", [(20, 5.0)], 20, 8.0, "uni_pc", images[:count])) < max(
        0.2, rounding(studio)
    )
    ours = generate(*single_files(models, "ti2v"), *SMALL, *TEXTS, *flags, "--steps", "4", *UNCOMPILED, *on(studio))
    assert distance(ours, on_canvas(studio, "ti2v", [(4, 5.0)], 4, 8.0, "uni_pc", images[:count])) < rounding(studio)


@pytest.mark.parametrize(("quality", "steps", "cfg"), [("balanced", 4, 1.0), ("fastest", 24, 3.5)])
def test_a_quality_gives_the_video_of_optimize(generate, studio, models, images, quality, steps, cfg):
    """Rounding to 8 bits amplifies a last bit. So the two may be about as far apart as each is from the exact video."""
    lora = "no_modulation.safetensors"
    flags = [*single_files(models, "i2v"), *SMALL, *TEXTS, "--image", images[0], "--lora", models / "loras" / lora]
    flags += ["--steps", steps, "--cfg", cfg, *on(studio)]
    exact = generate(*flags, *UNCOMPILED)
    ours = generate(*flags, "--quality", quality)
    report = generate.result["report"]
    assert (report["compile"], report["warnings"]) == ("aoti", []) and report["quantize"]
    stages = [(steps // 2, cfg), (steps, cfg)]
    theirs = on_canvas(studio, "i2v", stages, steps, 5.0, "euler", images[:1], [(lora, 1.0)] * 2, quality)
    assert distance(ours, theirs) < 1.2 * distance(exact, theirs)
    if quality == "fastest":
        assert report["forecast"]["computed"] < report["forecast"]["calls"] == 48
        assert distance(ours, theirs) < distance(exact, theirs) / 3


@pytest.mark.parametrize("kind", ["fp16", "fp8_scaled"])
def test_umt5_gives_stocks_embeddings_also_past_512_tokens(generate, cpu, models, fp16_experts, kind, monkeypatch):
    source = models / "text_encoders/tiny_umt5.safetensors"
    tensors = {name: t.half() if t.is_floating_point() else t for name, t in load_file(source).items()}
    tensors |= {name.replace("block.0.", "block.1."): t.flip(0) for name, t in tensors.items() if "block.0." in name}
    if kind == "fp8_scaled":
        tensors |= random_wan.fp8_scaled(
            {k: t for k, t in tensors.items() if ".block.23" not in k and ".layer." in k and "bias" not in k}
        )
    config = {"d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 2, "vocab_size": 320}
    save_file(tensors, path := source.with_stem(f"umt5 in {kind}"), {"config": json.dumps(config)})
    monkeypatch.setitem(globals(), "PROMPT", prompt := "(a camera:0.5) moves through light, " * 20)
    flags = [path if flag == source else flag for flag in single_files(models, "t2v", *fp16_experts["t2v"])]
    flags += [*SMALL, "--prompt", prompt, "--negative-prompt", NEGATIVE, "--steps", "2", *UNCOMPILED, *on(cpu)]
    theirs = on_canvas(cpu, "t2v", [(1, 3.5), (2, 3.5)], 2, 5.0, encoder=path.name, experts=fp16_experts["t2v"])
    assert distance(generate(*flags), theirs) < rounding(cpu)
    assert 0 < distance(generate(*flags, "--text-encoder", "int8"), theirs) < 3


def written(models, name):
    """Writes the fp16 model in a format, and its values in fp32 beside it. Returns the names of both."""
    source = load_file(models / "diffusion_models/fp16.safetensors")
    path = models / f"diffusion_models/as {name}.safetensors"
    metadata = {}
    if name.startswith("Q"):
        values = write_gguf(path := path.with_suffix(".gguf"), source, name)
    elif name == "LightX2V's INT8":
        tensors, values = unmarked(source, torch.int8, (-1, 1), "weight_scale")
    else:
        settings = {"format": name, "convrot": name == "int8_tensorwise"}
        tensors, metadata = in_comfy_format(source, settings, name == "nvfp4")
        values = source | {key: weight.dequantize().contiguous() for key, weight in by_kitchen(source, name).items()}
    if path.suffix != ".gguf":
        save_file(tensors, path, metadata)
    save_file({key: t.float() for key, t in values.items()}, models / f"diffusion_models/values of {name}.safetensors")
    return path.name, f"values of {name}"


@pytest.mark.parametrize("name", [*KITCHEN_LAYOUTS, "LightX2V's INT8", "Q8_0", "Q4_K", "Q6_K"])
def test_a_packed_file_gives_the_video_of_its_values(generate, models, images, device, name):
    packed, values = written(models, name)
    flags = [*SMALL, *TEXTS, "--image", images[0], "--steps", "2", "--cfg", "1", "--device", device]
    flags += ["--lora", models / "loras/no_modulation.safetensors", "--compile", "none"]
    reference = generate(*single_files(models, "i2v", values, values), *flags, "--quality", "exact")
    exact = generate(*single_files(models, "i2v", packed, packed), *flags, "--quality", "exact")
    # FP8 stays FP8, so the LoRA is rounded into it.
    assert distance(exact, reference) < (2 if "float8" in name else 0.02 if device.type == "cpu" else 1)
    assert distance(generate(*single_files(models, "i2v", packed, packed), *flags), reference) < 2


@pytest.mark.parametrize("name", [name for name in FORMATS if "prefix" in name or "fp8_scaled" in name])
def test_a_plain_or_scaled_file_gives_stocks_video(generate, cpu, models, images, name):
    tensors, metadata = FORMATS[name][0](load_file(models / "diffusion_models/fp16.safetensors"))
    save_file(tensors, models / f"diffusion_models/to generate {name}.safetensors", metadata)
    experts = [f"to generate {name}"] * 2
    flags = [*SMALL, *TEXTS, "--image", images[0], "--steps", "2", "--cfg", "1", *UNCOMPILED, *on(cpu)]
    theirs = on_canvas(cpu, "i2v", [(1, 1.0), (2, 1.0)], 2, 5.0, images=images[:1], experts=experts)
    # E5M2 is rounded again, to E4M3.
    assert distance(generate(*single_files(models, "i2v", *experts), *flags), theirs) < (2 if "e5m2" in name else 0.1)


def test_a_small_card_streams_takes_turns_and_gives_the_same_clips(
    wansprint, models, images, tmp_path, monkeypatch, device
):
    lora = models / "loras/no_modulation.safetensors"
    rows = [f"{index},light {index},{images[index % 2]},{lora}:{index // 4 + 1}" for index in range(8)]
    (tmp_path / "rows.csv").write_text("\n".join(["name,prompt,image,lora", *rows]), "utf-8")
    flags = ["generate", *single_files(models, "i2v"), *SMALL, "--steps", "2", "--cfg", "1", "--compile", "none"]
    flags += ["--jobs", "rows.csv", "--device", device]
    loads = []
    load = WeightStore.load

    def noted(store, *args, **kwargs):
        load(store, *args, **kwargs)
        loads.append((len(store.plan.linears), store.is_whole))

    monkeypatch.setattr(WeightStore, "load", noted)
    wansprint(*flags, "-o", "whole")
    umt5, expert = (7, False), 36
    assert loads == [umt5, (expert, True), (expert, True)]

    def room_for_half_an_expert(self, _):
        return 1_200_000 - sum(store.loaded_size for store in self._stores)

    loads.clear()
    monkeypatch.setattr(memory.CardMemory, "free_memory", room_for_half_an_expert)
    monkeypatch.setattr("wansprint.native.transformer.FileExpert.need", lambda *_: 0)
    monkeypatch.setattr(memory.CardMemory, "unload_for", lambda *_: None)
    monkeypatch.setattr("wansprint.vae.strips.StripCosts.fitting", lambda *_: [1])
    wansprint(*flags, "-o", "small")
    assert loads == [umt5, *[(expert, False)] * 4]
    assert clips_in(tmp_path / "small") == clips_in(tmp_path / "whole")


def test_files_are_found_by_name_in_a_comfyui_and_its_extra_paths(wansprint, models, images, tmp_path):
    for folder in ("models/unet/wan", "input", "../drive/more loras"):
        (tmp_path / "ComfyUI" / folder).mkdir(parents=True)
    for folder in ("vae", "text_encoders"):
        (tmp_path / "ComfyUI/models" / folder).symlink_to(models / folder)
    shutil.copy(models / "diffusion_models/fp16.safetensors", "ComfyUI/models/unet/wan")
    shutil.copy(models / "loras/no_modulation.safetensors", "drive/more loras/style.safetensors")
    shutil.copy(images[0], "ComfyUI/input/start.png")
    extra = "other:\n  base_path: ../drive\n  loras: |\n    none\n    more loras\n"
    (tmp_path / "ComfyUI/extra_model_paths.yaml").write_text(extra)
    flags = ["wan/fp16.safetensors", "--umt5", "tiny_umt5.safetensors", "--vae", "tiny_vae.safetensors"]
    flags += ["--image", "start.png", *SMALL, *TEXTS, "--steps", "1", *UNCOMPILED, "--comfyui", "ComfyUI"]
    result = wansprint("generate", *flags, "--lora", "style.safetensors:0.5")
    assert result["report"]["loras"] == {"transformer": [["style.safetensors", 0.5]]}
    assert "nor in ComfyUI" in wansprint("generate", *flags, "--lora", "other.safetensors", status=1)["error"]


def test_like_makes_a_clip_again_and_a_finished_clip_is_no_failure(wansprint, models, images, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    shutil.copy(images[0], "start.png")
    flags = ["generate", *single_files(models, "i2v"), *SMALL, "--prompt=--a=\n'b'", "--image", "start.png"]
    flags += ["--steps", "3", "--cfg-low", "1", "--lora", f"{models}/loras/no_modulation.safetensors:0.5,2"]
    flags += ["--quality", "fastest", "--compile", "none", "--forecast", "none", "--keep-blocks", "1", "--fps", "12"]
    report = wansprint(*flags, "-o", "first.mp4")["report"]
    first = tmp_path / "first.mp4"
    record = Record.read(first)
    assert {name: record.chosen[name] for name in ("quantize", "attention")}.items() <= report.items()
    assert record.flags["image"].startswith("~") and str(tmp_path) not in comment_of(first)
    stamp = first.stat().st_mtime_ns
    assert wansprint(*flags, "-o", "first.mp4")["report"] is None and first.stat().st_mtime_ns == stamp
    assert "exists" in wansprint(*flags, "--shift", "2", "-o", "first.mp4", status=1)["error"]

    again = wansprint("generate", "--like", "first.mp4")
    assert again["fps"] == 12 and distance(frames_of(again["path"]), frames_of(first)) == 0
    assert Record.read(tmp_path / again["path"]).is_same_clip(record)
    other = Record.read(tmp_path / wansprint("generate", "--like", "first.mp4", "--seed", "8")["path"])
    assert other.flags == {**record.flags, "seed": "8"} and other.loras == record.loras

    (tmp_path / "moved").mkdir()
    shutil.move("start.png", "moved")
    write_image(tmp_path / "start.png", 5)
    assert mentions(wansprint("generate", "--like", "first.mp4", status=1)["error"], "start.png", "changed", "--image")
    shutil.move("first.mp4", "moved")
    assert wansprint("generate", "--like", "moved/first.mp4", "-o", again["path"])["report"] is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"output": "elsewhere.mp4"}, "does not know"), ({"steps": "-1"}, "damaged record"), (None, "has no record")],
)
def test_like_trusts_no_record(wansprint, tmp_path, change, cause):
    record = Record("a", {"prompt": "a", **(change or {})}, [], {}, {}, {}, 0, [])
    with (tmp_path / "a.mp4").open("wb") as file:
        encode_video(np.zeros((1, 16, 16, 3), np.uint8), 16, file, {}, record.as_comment() if change else "[1")
    assert cause in wansprint("generate", "--like", "a.mp4", status=1)["error"]


def test_a_grey_image_of_16_bits_keeps_its_levels(tmp_path):
    Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16)).save(tmp_path / "grey.png")
    assert np.array(read_image(tmp_path / "grey.png"))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it has glibc fill new memory")
def test_the_same_frames_give_the_same_mp4_whatever_the_memory_held(images):
    wide = np.array(Image.open(images[0]).resize((872, 480)))
    frames = [wide[:, shift : shift + 832].copy() for shift in range(17)]
    m_perturb = -6
    videos = set()
    for byte in (1, 200, 0):
        ctypes.CDLL(None).mallopt(m_perturb, byte)
        encode_video(frames, 16, file := io.BytesIO(), worker.ENCODING)
        videos.add(file.getvalue())
    assert len(videos) == 1


def test_a_video_with_nan_is_not_saved(wansprint, models, tmp_path):
    tensors = load_file(models / "vae/tiny_vae.safetensors")
    save_file(tensors | {"decoder.head.2.bias": torch.tensor([0, math.nan, 0])}, tmp_path / "nan.safetensors")
    flags = [*single_files(models)[:-1], "nan.safetensors", *SMALL, *TEXTS, "--steps", "1", *UNCOMPILED]
    assert "holds NaN" in wansprint("generate", *flags, status=1)["error"] and not list(tmp_path.glob("*.mp4"))


FILES = "--umt5 tiny_umt5.safetensors --vae tiny_vae.safetensors"
MISTAKES = {
    "needs --umt5 and --vae": "tiny_t2v_high.safetensors",
    "is given as the high-noise one": f"tiny_t2v_low.safetensors --model-low tiny_t2v_high.safetensors {FILES}",
    "not the two experts of one model": f"tiny_t2v_high.safetensors --model-low tiny_i2v_low.safetensors {FILES}",
    "needs wan2.2_vae": f"tiny_ti2v.safetensors {FILES}",
    "not Wan's VAE": "fp16.safetensors --umt5 tiny_umt5.safetensors --vae models/loras/lightning.safetensors",
    "not ComfyUI's UMT5": "fp16.safetensors --umt5 models/vae/tiny_vae.safetensors --vae tiny_vae.safetensors",
    "needs CLIP vision": f"wan21.safetensors {FILES}",
    "needs a control video": f"vace.safetensors {FILES}",
    "is a variant of Wan": f"s2v.safetensors {FILES}",
    "Give one with --image": f"fp16.safetensors {FILES}",
    "need two experts": f"tiny_t2v_high.safetensors {FILES} --switch-step 1",
    "only 20 steps": f"tiny_t2v_high.safetensors --model-low tiny_t2v_low.safetensors {FILES} --switch-step 21",
    "limit is 2,097,152": f"tiny_t2v_high.safetensors {FILES} --size 16384x16384",
    "for Wan 1.3B": f"tiny_t2v_high.safetensors {FILES} --lora for_1.3b.safetensors",
    "Leave --offload out": f"fp16.safetensors {FILES} --offload model",
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_wrong_file_is_named_before_any_work(wansprint, variants, tmp_path, cause):
    (tmp_path / "models").symlink_to(variants)
    error = wansprint("generate", *MISTAKES[cause].split(), "--comfyui", ".", "--prompt", "a", status=1)["error"]
    assert cause in error and "Encoding" not in wansprint.err
