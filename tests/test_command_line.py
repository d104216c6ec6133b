"""The `wansprint` command. Most tests call its `main` in this process, which spares each an import of torch."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import psutil
import pytest
import torch
from clips import clips_in, distance, frames_of, python, write_image
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from PIL import Image
from pipelines import IMAGE, fused_by_diffusers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from studio import compile_, fuse, mentions, quantize, through
from test_checkpoints import FORMATS

from harness import random_wan
from harness.environment import ROOT
from harness.graph import Graph
from harness.tiny_pipelines import pipeline
from wansprint.batch.worker import ENCODING
from wansprint.cli.main import main
from wansprint.cli.parser import make_parser
from wansprint.graph.profile.results import read_profile
from wansprint.util.errors import WanSprintError
from wansprint.util.new_file import numbered
from wansprint.util.video import write_video
from wansprint.weights.model_file import read_models

JOB = ["--prompt", "a red kite", "--size", "64x48", "--frames", "9", "--steps", "3", "--cfg", "1", "--seed", "1"]
EAGER = ["--quantize", "none", "--compile", "none"]
# Scripts depend on these. Flags may be added, and never renamed or removed.
GRAPH, DEVICE = "--quantize --keep-blocks --compile --preset --options", "--device --dtype"
FLAGS = {
    "doctor": DEVICE,
    "bake": f"-o --output --lora --quantize --keep-blocks {DEVICE}",
    "compile": f"{GRAPH} {DEVICE}",
    "profile": f"-o --output --tokens --sms --warmup --runs --seconds {GRAPH} --attention --tolerance {DEVICE}",
    "generate": "--prompt --negative-prompt --image -o --output --size --frames --steps --cfg --shift --seed --fps "
    f"--lora {GRAPH} --attention --tolerance --text-encoder --offload --tile-vae --timeout {DEVICE} "
    "--model-low --umt5 --vae --comfyui --jobs --like --last-image --cfg-low --switch-step --sampler --quality "
    "--forecast --workers --ray",
    "cache": "--timings",
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines (é)")
    for kind in ("t2v", "i2v", "5b"):
        pipeline(kind).save_pretrained(root / kind)
    IMAGE.resize((64, 48)).save(root / "start.png")
    return root


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_the_docs_name_them(command, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "--help"])
    words, page = capsys.readouterr().out.replace(",", " ").split(), (ROOT / "docs/command-line.md").read_text("utf-8")
    flags = {word for word in words if word.startswith("--") and word != "--help"}
    assert {*FLAGS[command].split(), "--json", "--quiet", "--debug"} <= set(words)
    assert [flag for flag in flags if f"`{flag}" not in page] == []


def test_help_the_cache_and_mistakes_need_no_torch():
    code = "from wansprint.cli.main import *; main(['cache']); main(['bake']); print('torch' in sys.modules)"
    done = subprocess.run(**python("-c", code), capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == "False" and "packages" in done.stdout
    assert done.stderr.count("\n") == 1 and mentions(done.stderr, "required: model", "wansprint bake --help")


def test_doctor(wansprint, device, capsys):
    sections = wansprint("doctor", "--device", device)["sections"]
    assert "auto chose " in sections["What auto picks"][0]
    assert sections["Versions"][0].startswith("WanSprint 0.")
    assert main(["doctor", "--device", str(device), "--quiet"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Next step\n  ") and "Trying" not in err and "Trying the kernels" in wansprint.err


def test_doctor_times_a_block_diffusers_way_and_ours(wansprint, device):
    _, _, theirs, ours, how = wansprint("doctor", "--device", device, "--speed")["sections"]["Speed"]
    print(theirs, ours, how, sep="\n")
    assert theirs.startswith("diffusers") and theirs.endswith("1.00×    0.0%")
    assert ours.startswith("WanSprint") and 0 < float(ours.split()[-1].rstrip("%")) < 6
    assert "compiled by AOTInductor" in how


def test_generate_gives_diffusers_own_video(wansprint, folders, models):
    lightning = models / "loras/lightning.safetensors"
    flags = [*JOB, "--image", folders / "start.png", "--lora", f"{lightning}:3,1", "--device", "cpu"]
    result = wansprint("generate", folders / "i2v", *flags)
    assert (result["path"], result["frames"], result["fps"]) == ("wansprint_00001_.mp4", 9, 16)
    assert (result["report"]["quantize"], result["report"]["compile"]) == ("int8", "aoti")
    assert "Sampling: 100%" in wansprint.err and "Converting transformer_2: 100%" in wansprint.err
    exact = wansprint("generate", folders / "i2v", *flags, *EAGER)["path"]
    assert exact == "wansprint_00002_.mp4"

    def by_diffusers(*strengths):
        inputs = {"prompt": "a red kite", "width": 64, "height": 48, "num_frames": 9, "num_inference_steps": 3}
        pipe, generator = fused_by_diffusers(pipeline("i2v"), lightning, *strengths), torch.Generator().manual_seed(1)
        [frames] = pipe(IMAGE.resize((64, 48)), **inputs, guidance_scale=1, generator=generator).frames
        return frames_of(write_video(frames, 16, folders, [f"{strengths}.mp4"], ENCODING))

    reference = by_diffusers(3.0, 1.0)
    assert 2 * distance(frames_of(exact), reference) < distance(by_diffusers(1.0, 3.0), reference)
    assert distance(frames_of(result["path"]), reference) < distance(by_diffusers(1.0, 3.0), reference)


def test_a_video_keeps_its_colours_and_one_with_nan_is_not_saved(tmp_path):
    frames = np.broadcast_to(np.array([0.8, 0.3, 0.1]), (5, 32, 48, 3))
    assert distance(frames_of(write_video(frames, 16, tmp_path, ["flat.mp4"])), frames * 255) < 2
    with pytest.raises(WanSprintError, match="holds NaN"):
        write_video(frames * np.nan, 16, tmp_path, ["nan.mp4"])
    assert [path.name for path in tmp_path.iterdir()] == ["flat.mp4"]


def test_generate_from_a_hub_id_and_the_flags_that_change_the_video(wansprint, folders, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--studio--wan", "0" * 40
    shutil.copytree(folders / "5b", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def video(model, *flags):
        given = [*JOB, "--size", "64x32", *flags]
        settings = dict(zip(given[::2], given[1::2], strict=True))
        result = wansprint("generate", model, *itertools.chain(*settings.items()), *EAGER, "--device", "cpu")
        assert result["fps"] == 24
        return frames_of(result["path"])

    plain = video("studio/wan")
    assert plain.shape == (9, 32, 64, 3) and distance(plain, video(folders / "5b")) == 0
    for flags in (["--seed", "2"], ["--shift", "9"], ["--cfg", "4"], ["--image", folders / "start.png"]):
        assert distance(plain, video("studio/wan", *flags)) > 0
    assert distance(video("studio/wan", "--steps", "16"), video("studio/wan", "--steps", "16", "--forecast", "1")) > 0


def test_a_folder_takes_a_last_image_and_each_experts_cfg_and_steps_as_diffusers_does(wansprint, folders, tmp_path):
    last = write_image(tmp_path / "last.png", 1, (64, 48))
    flags = ["--image", folders / "start.png", "--last-image", last, "--cfg-low", "4", "--switch-step", "2"]
    ours = frames_of(wansprint("generate", folders / "i2v", *JOB, *flags, *EAGER, "--device", "cpu")["path"])

    def by_diffusers(high_steps, **inputs):
        pipe = pipeline("i2v")
        pipe.scheduler.set_timesteps(3)
        pipe.register_to_config(boundary_ratio=(float(pipe.scheduler.timesteps[high_steps - 1]) - 1) / 1000)
        inputs = {"last_image": Image.open(last), "guidance_scale_2": 4, **inputs}
        inputs |= {"width": 64, "height": 48, "num_frames": 9, "num_inference_steps": 3, "guidance_scale": 1.000001}
        [frames] = pipe(
            IMAGE.resize((64, 48)), "a red kite", **inputs, generator=torch.Generator().manual_seed(1)
        ).frames
        return frames_of(write_video(frames, 16, tmp_path, numbered("by diffusers", 1, ".mp4"), ENCODING))

    others = by_diffusers(1), by_diffusers(2, last_image=None), by_diffusers(2, guidance_scale_2=1)
    assert distance(ours, by_diffusers(2)) < min(distance(ours, other) for other in others) / 2


def test_a_sheet_on_a_folder_gives_each_row_the_clip_that_it_gets_alone(wansprint, folders, models, tmp_path):
    flags = [folders / "5b", *JOB, *EAGER, "--device", "cpu"]
    flags[flags.index("64x48")] = "64x32"
    image = folders / "start.png"
    lora = models / "loras/lightning.safetensors"
    (tmp_path / "rows.csv").write_text(f"name,image,lora,shift\na,,{lora},9\nb,{image},,\nc,,,\n", "utf-8")
    assert wansprint("generate", *flags, "--jobs", "rows.csv", "-o", "clips")["rendered"] == 3
    for name, own in {"a": ["--lora", lora, "--shift", "9"], "b": ["--image", image], "c": []}.items():
        wansprint("generate", *flags, *own, "-o", f"alone/{name}.mp4")
    assert clips_in(tmp_path / "clips") == clips_in(tmp_path / "alone")
    assert len(set(clips_in(tmp_path / "clips").values())) == 3


@pytest.mark.gpu
def test_generate_on_a_card_gives_one_video_with_every_offload(wansprint, folders):
    flags = [*JOB, "--image", folders / "start.png", "--text-encoder", "int8"]
    results = [
        wansprint("generate", folders / "i2v", *flags, "--offload", way) for way in ("auto", "model", "sequential")
    ]
    assert [result["offload"] for result in results] == ["none", "model", "sequential"]
    assert {distance(frames_of(result["path"]), frames_of(results[0]["path"])) for result in results} == {0}


def torchrun(ranks, *arguments):
    command = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--standalone", "--local-addr", "127.0.0.1"]
    return python(*command, "-m", "wansprint", "generate", *arguments)


@pytest.mark.long
def test_generate_under_torchrun(wansprint, folders, device):
    flags = [folders / "t2v", *JOB, *EAGER, "--device", device.type]
    flags[flags.index("64x48")] = "48x48"
    done = subprocess.run(**torchrun(2 if device.type == "cpu" else 1, *flags, "--json"), capture_output=True)
    assert done.returncode == 0, done.stderr
    shared, alone = json.loads(done.stdout), wansprint("generate", *flags)
    assert "shared among" in shared["report"]["lines"][-2]
    assert distance(frames_of(shared["path"]), frames_of(alone["path"])) < 1


@pytest.mark.long
def test_a_killed_rank_ends_the_job_under_torchrun(folders, tmp_path):
    command = torchrun(
        2, folders / "t2v", "--prompt=a", "--size=64x48", "--frames=9", "--steps=1000", "--device=cpu", *EAGER
    )
    with (log := tmp_path / "log").open("w") as file, psutil.Popen(**command, stderr=file, cwd=tmp_path) as launcher:
        while "Sampling" not in log.read_text(errors="replace"):
            assert launcher.poll() is None, log.read_text()
            time.sleep(0.1)
        ranks = launcher.children()
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").send_signal(signal.SIGKILL)
        assert launcher.wait(timeout=120) != 0
    assert not psutil.wait_procs(ranks, timeout=10)[1] and not list(tmp_path.glob("*.mp4"))


@pytest.mark.parametrize("source", ["fp16", "fp8_scaled"])
def test_bake_writes_what_the_save_node_writes_and_stock_loads_it(wansprint, cpu, models, source):
    loras = {"lightx2v": 3.0, "lightning": -0.5}
    chain, graph = [*(fuse(*lora) for lora in loras.items()), quantize(keep_blocks="1")], Graph()
    graph.add(
        "WanSprintSave",
        "save",
        model=through(chain, graph, graph.load(f"{source}.safetensors")),
        filename_prefix="by node",
    )
    saved = cpu.file(cpu.run(graph).output("save")["files"][0])
    flags = [
        part for name, strength in loras.items() for part in ("--lora", f"{models}/loras/{name}.safetensors:{strength}")
    ]
    flags += [models / f"diffusion_models/{source}.safetensors", "--keep-blocks", "1", "--device", "cpu"]

    baked = wansprint("bake", *flags, "--dtype", "float32")["files"][0]["path"]
    assert baked == f"{source}_wansprint.safetensors"
    ours, theirs = load_file(baked), load_file(saved)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name].float(), theirs[name].float())] == []
    assert safe_open(baked, "pt").metadata()["wansprint"] == safe_open(saved, "pt").metadata()["wansprint"]

    wansprint("bake", *flags, "-o", models / f"diffusion_models/baked {source}.safetensors")
    assert cpu.sample([], model=f"baked {source}").distance(cpu.sample(chain[:2], model=source)) < 0.05


@pytest.mark.parametrize("name", FORMATS)
def test_bake_reads_each_format_as_stock_does(wansprint, cpu, models, name):
    tensors, metadata = FORMATS[name][0](load_file(models / "diffusion_models/fp16.safetensors"))
    others = {"vae.decoder.weight": torch.zeros(2)} if "prefix" in name else {}
    save_file(tensors | others, source := models / f"diffusion_models/to bake {name}.safetensors", metadata)
    flags = ["--quantize", "none", "--dtype", "float32", "-o", source.with_stem(f"from {name}")]
    [file] = wansprint("bake", source, *flags)["files"]
    assert not [key for key in load_file(file["path"]) if "vae" in key]
    # E5M2 is rounded again, to E4M3. Stock rounds the activations of an INT8 layer.
    assert cpu.sample([], model=f"from {name}").distance(cpu.sample([], model=source.stem)) < (
        0.03 if "e5m2" in name else 0.02 if "INT8" in name else 0.003
    )


MISSING = {
    "fp16": ["time_embedding.2.bias", "text_embedding.0.weight", "blocks.1.", "blocks.2.norm3.bias"],
    "wan21": ["img_emb.", "blocks.0.cross_attn.k_img."],
    "vace": ["vace_blocks.1.ffn.0.weight", "vace_patch_embedding.", "vace_blocks.0.before_proj."],
    "control_22": ["ref_conv.weight"],
}


@pytest.mark.parametrize("name", MISSING)
def test_bake_refuses_a_model_with_tensors_missing(wansprint, variants, tmp_path, name):
    tensors = load_file(variants / f"diffusion_models/{name}.safetensors")
    for start in MISSING[name]:
        path = tmp_path / f"{start}safetensors"
        save_file({key: tensor for key, tensor in tensors.items() if not key.startswith(start)}, path)
        assert mentions(wansprint("bake", path, status=1)["error"], f"has no {start}", "not a whole model")
    assert not list(tmp_path.glob("*wansprint*"))


def test_bake_refuses_a_real_wans_width_with_fewer_blocks_unless_it_is_pruned(wansprint, tmp_path):
    save_file(random_wan.model(random_wan.Size(1536, 64, 1), 0, torch.float16), path := tmp_path / "cut.safetensors")
    assert mentions(wansprint("bake", path, status=1)["error"], "1 of the 30 blocks", "--pruned")
    assert len(wansprint("bake", path, "--pruned", "--quantize", "none")["files"]) == 1


def test_bake_that_is_stopped_at_the_second_expert_can_be_run_again(wansprint, folders, tmp_path, monkeypatch):
    def stop_at_the_second(_, stage, *__):
        if "low_noise" in stage:
            raise KeyboardInterrupt

    command = ["bake", folders / "t2v", "-o", "wan.safetensors"]
    with monkeypatch.context() as patch:
        patch.setattr("wansprint.cli.console.Console.progress", stop_at_the_second)
        wansprint(*command, status=130)
    assert list(tmp_path.iterdir()) == []
    assert len(wansprint(*command)["files"]) == 2


def test_bake_finds_every_variant_whole(variants):
    names = re.findall(r'(?m)^    "(\w+)": {"model_type"', (ROOT / "tests/harness/tiny_variants.py").read_text())
    files = [file for name in names if (file := variants / f"diffusion_models/{name}.safetensors").exists()]
    assert len([model for file in files for model in read_models(str(file))]) == len(files) > 12


def test_bake_takes_both_experts_of_a_folder_and_unquantized_diffusers_reads_them(wansprint, folders, models, device):
    lightning = models / "loras/lightning.safetensors"
    flags = ["--lora", f"{lightning}:3,1", "--quantize", "none", "-o", "new/wan.safetensors", "--device", device]
    paths = [file["path"] for file in wansprint("bake", folders / "t2v", *flags)["files"]]
    assert paths == ["new/wan_high_noise.safetensors", "new/wan_low_noise.safetensors"]
    reference = fused_by_diffusers(pipeline("t2v"), lightning, 3.0, 1.0)
    for path, model in zip(paths, (reference.transformer, reference.transformer_2), strict=True):
        torch.testing.assert_close(convert_wan_transformer_to_diffusers(load_file(path)), model.state_dict())
    [again] = wansprint("bake", paths[1], "--lora", f"{lightning}:5,-1", "--device", device)["files"]
    assert again["fp8_layers"] == 30 and 0 < again["worst_error"] < 0.03


def test_compile_from_a_header_alone_gives_the_packages_that_comfyui_uses(wansprint, studio, models, cache, tmp_path):
    whole = (models / "diffusion_models/fp8_scaled.safetensors").read_bytes()
    (tmp_path / "header").write_bytes(whole[: 8 + int.from_bytes(whole[:8], "little")])
    result = wansprint("compile", "header", *["--device", "cpu"] * ("--cpu" in studio.flags))
    assert [name.split("-")[0] for name in result["packages"]] == ["patch_embed", "before", "after"]
    packages = sorted(cache.glob("*.pt2"))
    assert set(result["packages"]) <= {path.name for path in packages}
    graphs = studio.sample([quantize(format="auto"), compile_()], model="fp8_scaled").graphs()
    assert (graphs.backend, graphs.compiled, graphs.total) == ("aoti", 0, 3)
    assert sorted(cache.glob("*.pt2")) == packages


def test_compile_from_configs_alone_and_a_fallback_is_a_failure(wansprint, folders, tmp_path, monkeypatch):
    shutil.copytree(folders / "i2v", tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    assert wansprint("compile", "configs", "--device", "cpu")["compile"] == "aoti"
    monkeypatch.setenv("CXX", "no-such-compiler")
    error = wansprint("compile", "configs", "--device", "cpu", "--options", '{"max_fusion_size": 62}', status=1)[
        "error"
    ]
    assert "The cache was not filled" in error and "no-such-compiler" in error


def test_profile(wansprint, models, device):
    flags = ["--tokens", "64x48x9, 50", "--runs", "2", "--warmup", "0", "--device", device]
    result = wansprint("profile", models / "diffusion_models/fp16.safetensors", *flags)
    profile = read_profile(Path(result["files"][0]).read_text())
    assert profile == result["profile"] and profile["complete"] and profile["grid"]["token_counts"] == [36, 50]
    assert not [cell for cell in profile["cells"] + profile["wholes"] if "failure" in cell]
    assert {"self-attention", "feed-forward up"} <= {row["part"] for row in profile["parts"]}
    assert [row["name"] for row in profile["wholes"][:2]] == ["the real block", "the uncompiled block"]
    assert result["files"][1].endswith("time.png")


def test_cache_lists_and_clears_only_its_own_files(wansprint, tmp_path, monkeypatch):
    monkeypatch.setenv("WANSPRINT_CACHE", str(folder := tmp_path / "cache"))
    assert wansprint("cache", "list")["packages"] == []
    folder.mkdir()
    package, timing = f"after-{'a' * 16}-{'b' * 16}.pt2", f"timing-{'c' * 16}.txt"
    for name in (package, timing, "my model.pt2"):
        (folder / name).write_text("12345")
    assert [(row["name"], row["bytes"]) for row in wansprint("cache")["packages"]] == [(package, 5)]
    assert wansprint("cache", "clear")["removed"] == 1 and (folder / timing).exists()
    assert wansprint("cache", "clear", "--timings")["removed"] == 1
    assert [path.name for path in folder.iterdir()] == ["my model.pt2"]


MISTAKES = {
    "invalid choice: 'fry'": ("fry", 2),
    "no size like 832x480": ("generate t2v --prompt a --size big", 2),
    "no whole number from 1 to 1000": ("generate t2v --prompt a --steps 0", 2),
    "--prompt: it is given twice": ("generate t2v --prompt a --prompt b", 2),
    "4n + 1, such as 81": ("generate t2v --prompt a --frames 80", 1),
    "steps of 16, such as 832x480": ("generate t2v --prompt a --size 830x480", 1),
    "Give one with --image": ("generate i2v --prompt a", 1),
    "Leave --image out": ("generate t2v --prompt a --image start.png", 1),
    "page.safetensors cannot be read": ("generate i2v --prompt a --image page.safetensors", 1),
    "has no model_index.json": ("generate t2v/transformer --prompt a", 1),
    "old.mp4 exists": ("generate t2v --prompt a -o old.mp4", 1),
    "has to end in .mp4": ("generate t2v --prompt a -o video.gif", 1),
    "cannot be written to": ("generate t2v --prompt a -o old.mp4/video.mp4", 1),
    "There is no cuda:99": ("doctor --device cuda:99", 1),
    "missing.safetensors does not exist": ("bake models/missing.safetensors", 1),
    "page.safetensors exists": ("bake t2v/transformer -o page.safetensors", 1),
    "is a web page": ("compile page.safetensors", 1),
    "is not a Wan diffusion model": ("compile t2v/vae/diffusion_pytorch_model.safetensors", 1),
    "WanSprint cannot decode": ("bake int8.safetensors", 1),
    "LoRA nothing is not there": ("bake t2v --lora nothing:0.5", 1),
    "neither a count nor a size": ("profile t2v --tokens many", 1),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_with_no_stack_trace_and_leaves_no_file(wansprint, folders, tmp_path, cause):
    for path in folders.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html>")
    (tmp_path / "old.mp4").write_text("a video")
    save_file({"blocks.0.ffn.0.weight": torch.zeros(2, 2, dtype=torch.int8)}, tmp_path / "int8.safetensors")
    before, (line, status) = sorted(tmp_path.iterdir()), MISTAKES[cause]
    error = wansprint(*line.split(), status=status)["error"]
    assert cause in error and wansprint.err.endswith(f"wansprint: {error}\n")
    assert sorted(tmp_path.iterdir()) == before and (tmp_path / "old.mp4").read_text() == "a video"


def test_a_stop_signal_leaves_no_half_written_file(wansprint, models, tmp_path, monkeypatch):
    monkeypatch.setattr("wansprint.cli.console.Console.progress", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert wansprint("bake", models / "diffusion_models/fp16.safetensors", status=130) == {"error": "Interrupted."}
    assert list(tmp_path.iterdir()) == []
