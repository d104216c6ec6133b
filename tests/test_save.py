"""The Save node."""

import hashlib
import json
import shutil
import sys
from datetime import date

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from studio import (
    Studio,
    attention,
    compile_,
    fuse,
    load,
    loader,
    mentions,
    patch,
    quantize,
    stock,
    stock_lora,
    through,
)

from harness import random_wan
from harness.client import PromptError
from harness.formats import write_gguf
from harness.graph import Graph
from wansprint.util.errors import WanSprintError
from wansprint.util.new_file import new_file, numbered
from wansprint.util.quality import relative_error

Q = "blocks.1.self_attn.q"


def prompt(chain, prefix, model="fp16"):
    graph = Graph()
    graph.add("WanSprintSave", "save", model=through(chain, graph, load(graph, model)), filename_prefix=prefix)
    return graph


def save(studio, models, chain, name, **settings):
    """Gives the file, copied among the models under `name`, and the node's text."""
    result = studio.run(prompt(chain, f"baked/{name}", **settings))
    path = models / f"diffusion_models/{name}.safetensors"
    path.unlink(missing_ok=True)
    return shutil.copy(studio.file(result.output("save")["files"][0]), path), result.text("save")


def weight(path):
    tensors = load_file(path)
    return tensors[f"{Q}.weight"].float() * tensors.get(f"{Q}.weight_scale", tensors.get(f"{Q}.scale_weight", 1))


def files(studio):
    return sorted(path for path in (studio.base / "output").rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def without_our_pack(tmp_path_factory, models):
    studio = Studio(tmp_path_factory.mktemp("stock"), models, ["--cpu"], {})
    (studio.base / "custom_nodes/WanSprint").unlink()
    with studio:
        assert not studio.request("/object_info/WanSprintSave")
        yield studio


@pytest.mark.parametrize("model", ["fp16", "fp8_scaled"])
def test_stock_comfyui_loads_it_and_gives_the_same_latents(studio, without_our_pack, models, model):
    chain = [fuse("lightx2v", 0.8), stock_lora("lightning"), quantize(keep_blocks="0"), compile_(), attention("exact")]
    path, text = save(studio, models, chain, f"from {model}", model=model)
    reference = studio.sample(chain[:2], model=model)
    assert without_our_pack.sample([], model=path.stem).distance(reference) < 0.04
    assert studio.sample([], model=path.stem).distance(reference) < 0.04
    assert studio.sample([], model=model).distance(reference) > 0.2
    assert mentions(text, 20 if model == "fp16" else 30, "FP8")

    with safe_open(path, "pt") as file:
        recipe, dtypes = json.loads(file.metadata()["wansprint"]), {file.get_slice(f"{Q}.weight").get_dtype()}
        assert json.loads(file.metadata()["prompt"])["save"]["class_type"] == "WanSprintSave"
    assert dtypes == {"F8_E4M3"}
    assert recipe == {
        "format": 1,
        "loras": [{"name": "lightx2v.safetensors", "strength": 0.8}],
        "weights_patched_by_other_nodes": 30,
        "quantize": {"format": "fp8", "keep_blocks": [0]},
        "compile": {"backend": "aoti", "options": {}},
        "attention": {"mode": "exact", "tolerance": recipe["attention"]["tolerance"]},
    }


def test_the_stated_error_is_that_of_one_rounding_of_the_fp32_sum(cpu, models):
    path, text = save(cpu, models, [fuse("lightning"), quantize()], "rounded once")
    exact, plain_text = save(cpu, models, [fuse("lightning")], "not rounded")
    total = weight(exact)
    scale = total.abs().max() / 448
    assert relative_error(weight(path), (total / scale).to(torch.float8_e4m3fn).float() * scale) < 0.002
    stated = float(text.split("fp32 sum: ")[1].split()[0])
    assert stated == pytest.approx(relative_error(weight(path), total), rel=0.03)
    assert "No layer is FP8" in plain_text
    assert cpu.sample([], model=exact.stem).distance(cpu.sample([fuse("lightning")])) < cpu.rounding


def test_a_lora_of_one_percent_survives_on_an_fp8_file(studio, models):
    before = weight(models / "diffusion_models/fp8_scaled.safetensors")
    path, _ = save(studio, models, [fuse("lightning", 0.05), quantize()], "barely moved", model="fp8_scaled")
    lora = {key.split(f"{Q}.")[-1]: t.float() for key, t in load_file(models / "loras/lightning.safetensors").items()}
    delta = 0.05 / 8 * lora["lora_up.weight"] @ lora["lora_down.weight"]
    assert float(((weight(path) - before) * delta).sum() / delta.square().sum()) == pytest.approx(1, abs=0.05)


def test_loaded_again_it_keeps_its_codes_through_quantize_and_save(studio, models):
    path, _ = save(studio, models, [fuse("lightx2v"), quantize()], "first")
    tensors, graph = load_file(path), Graph()
    graph.add("HarnessWeightDigests", "codes", model=graph.quantize(graph.load(path.name)))
    codes = {name: t.view(torch.uint8).numpy() for name, t in tensors.items() if t.dtype == torch.float8_e4m3fn}
    assert studio.run(graph).output("codes")["digests"] == [
        {n: hashlib.sha256(c).hexdigest() for n, c in codes.items()}
    ]
    again, _ = save(studio, models, [quantize()], "second", model="first")
    assert torch.equal(weight(again), weight(path))


def test_a_gguf_model_is_saved_as_fp8(cpu, models):
    folder = models / "diffusion_models"
    decoded = write_gguf(folder / "to save.gguf", random_wan.model(random_wan.TINY, 30, torch.float16), "Q4_0")
    save_file(decoded, folder / "to save.safetensors")
    model = loader("HarnessLoadGguf", unet_name="to save.gguf")
    path, _ = save(cpu, models, [fuse("lightning"), quantize()], "from gguf", model=model)
    assert cpu.sample([], model=path.stem).distance(cpu.sample([stock_lora("lightning")], model="to save")) < 0.04


@pytest.mark.parametrize("model", ["vace", "s2v", "flow_rvs"])
def test_a_variant_stays_what_it_was(cpu, variants, model):
    path, _ = save(cpu, variants, [], f"saved {model}", model=model)
    assert cpu.sample([], model=path.stem).distance(cpu.sample([], model=model)) == 0


def test_never_overwrites(cpu, tmp_path):
    first = cpu.file(cpu.run(prompt([], "José 王/same")).output("save")["files"][0])
    content = first.read_bytes()
    second = cpu.file(cpu.run(prompt([quantize()], "José 王\\same")).output("save")["files"][0])
    assert (first.read_bytes(), second) == (content, first.with_name("same_00002_.safetensors"))

    with new_file(tmp_path, numbered("a", 1, ".safetensors"), 0) as target:
        target.file.write(b"ours")
        (tmp_path / "a_00001_.safetensors").write_bytes(b"came meanwhile")
    assert [path.read_bytes() for path in sorted(tmp_path.iterdir())] == [b"came meanwhile", b"ours"]


@pytest.mark.parametrize(
    "prefix",
    ["../x", "a/../../x", "..\\x", "{base}/x", "C:\\x", "C:x", "link/x", "link/a/x", "", ".", "a\0b", "x" * 201],
)
def test_never_leaves_the_output_folder(cpu, tmp_path, prefix):
    (cpu.base / "output").mkdir(exist_ok=True)
    (link := cpu.base / "output/link").symlink_to(tmp_path)
    with pytest.raises(PromptError, match="node save: filename_prefix"):
        cpu.run(prompt([], prefix.replace("{base}", str(tmp_path))))
    link.unlink()
    assert not [*tmp_path.iterdir(), *cpu.base.glob("x*")]


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_a_disk_that_fills_up_leaves_no_file(cpu):
    before, limits = files(cpu), cpu.process.rlimit(psutil.RLIMIT_FSIZE)
    cpu.process.rlimit(psutil.RLIMIT_FSIZE, (5 << 20, limits[1]))
    try:
        with pytest.raises(PromptError, match=r"node save: The file cannot be written: .* Nothing was saved"):
            cpu.run(prompt([quantize()], "full"))
    finally:
        cpu.process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert files(cpu) == before


def test_a_disk_that_is_too_small_is_refused_at_once(tmp_path):
    with pytest.raises(WanSprintError, match=r"needs .* GiB free"), new_file(tmp_path, ["a"], 1 << 60):
        pytest.fail("it began to write")
    assert not list(tmp_path.iterdir())


def test_a_cancel_leaves_no_file(studio):
    before = files(studio)
    result = studio.run(prompt([quantize(), patch("cancel")], "cancelled"))
    assert result.events["execution_interrupted"]["node_id"] == "save"
    assert files(studio) == before


def test_what_a_file_cannot_hold_is_refused(cpu, models):
    bypass = stock("LoraLoaderBypassModelOnly", lora_name="lightning.safetensors", strength_model=1.0)
    with pytest.raises(PromptError, match="node save: The patch 'bypass_lora' changes no weight"):
        cpu.run(prompt([quantize(), bypass], "bypass"))
    save_file({f"{Q}.diff": torch.full((256, 256), 3e38)}, models / "loras/huge.safetensors")
    with pytest.raises(PromptError, match=f"node save: {Q}.weight holds NaN or infinity"):
        cpu.run(prompt([fuse("huge", 9.0), quantize()], "huge"))


@pytest.mark.core
def test_a_file_that_was_removed_is_written_again_and_one_that_is_there_is_not(cpu):
    graph = prompt([], "diffusion_models/again")
    result = cpu.run(graph)
    path = cpu.file(result.output("save")["files"][0])
    assert "Press R to refresh" in result.text("save")
    assert path.name in cpu.request("/models/diffusion_models")
    for _ in range(2):
        cpu.run(graph)
        assert list(path.parent.glob("again*")) == [path]
        path.unlink()
        assert cpu.file(cpu.run(graph).output("save")["files"][0]).exists()
    path.unlink()


def test_a_date_is_filled_in_as_stock_does_and_a_place_that_the_loader_misses_is_named(cpu):
    days = [date.today()]
    result = cpu.run(prompt([], "%date:yyyy-MM-dd%/wan %date:d.M.yy%"))
    days.append(date.today())
    [file] = result.output("save")["files"]
    names = [(day.isoformat(), f"wan {day.day}.{day.month}.{day:%y}_00001_.safetensors") for day in days]
    assert (file["subfolder"], file["filename"]) in names
    assert "will not list it" in result.text("save")
    with pytest.raises(PromptError, match=r"gives at \d\d:\d\d, .* cannot have a colon"):
        cpu.run(prompt([], "at %date:hh:mm%"))
