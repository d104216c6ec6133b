"""Changing LoRAs after `optimize`, against a fresh `optimize` and against diffusers with PEFT."""

import copy
import random
import shutil

import diffusers
import huggingface_hub
import pytest
import torch
from cases import cases
from pipelines import EXACT, bare, call, fused_by_diffusers, sample
from safetensors.torch import save_file
from test_pipeline import EAGER, EAGER_FP8, OFFLOADS, ONLY_FUSE, variant

from harness import random_wan
from harness.random_wan import TINY
from harness.tiny_pipelines import pipeline
from wansprint import Lora, WanSprintError, optimize, set_loras
from wansprint.compile.graphs import package_store
from wansprint.util.quality import relative_error


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pipeline("i2v").save_pretrained(folder := tmp_path_factory.mktemp("wan") / "i2v", max_shard_size="6MB")
    for seed, name in enumerate(("kite", "rain")):
        save_file(random_wan.lightning(TINY, 20 + seed, change=0.2), folder / f"{name}.safetensors")
    for seed, part in enumerate(("ffn", "blocks.1")):
        lora = random_wan.lightning(TINY, 30 + seed, change=0.2)
        name = part.replace("s.", "_")
        save_file({key: tensor for key, tensor in lora.items() if part in key}, folder / f"{name}.safetensors")
    return folder


@pytest.fixture
def lightx2v(models):
    return Lora(models / "loras/lightx2v.safetensors", (3.0, 1.0))


def load(folder, **settings):
    pipe = diffusers.WanImageToVideoPipeline.from_pretrained(folder, **settings)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def transformer(folder):
    return diffusers.WanTransformer3DModel.from_pretrained(folder, subfolder="transformer_2")


def optimized(model, loras, settings=EAGER, **more):
    optimize(model, loras, **{"device": "cpu", **settings, **more})
    return model


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [({}, torch.float32), (EAGER_FP8, torch.bfloat16), (ONLY_FUSE, torch.float32)],
    ids=["compiled", "rounded as it loaded", "only fused"],
)
def test_a_change_gives_every_bit_of_a_fresh_optimize_with_no_compile(device, folder, lightx2v, settings, dtype):
    def fresh(loras):
        return optimized(load(folder, dtype=dtype), loras, settings, device=device)

    pipe, kite = fresh(lightx2v), (folder / "kite.safetensors", 0.7)
    first, plain, with_kite, packages = sample(pipe), sample(fresh(None)), sample(fresh(kite)), {*package_store.loaded}
    assert min(relative_error(first, plain), relative_error(with_kite, plain)) > 0.05
    pipe.disable_lora()
    assert torch.equal(sample(pipe), plain)
    pipe.enable_lora()
    assert torch.equal(sample(pipe), first)
    assert "kite.safetensors at 0.7: 30 layers changed" in set_loras(pipe, kite)[0]
    assert torch.equal(sample(pipe), with_kite)
    pipe.unload_lora_weights()
    assert torch.equal(sample(pipe), plain)
    assert {*package_store.loaded} == packages


def test_diffusers_methods_do_what_they_do_with_peft(folder):
    ours, theirs = optimized(load(folder), None), load(folder)
    kite, rain = folder / "kite.safetensors", folder / "rain.safetensors"
    steps = [
        lambda pipe: pipe.load_lora_weights(kite, adapter_name="kite"),
        lambda pipe: pipe.load_lora_weights(folder, weight_name=rain.name, adapter_name="rain"),
        lambda pipe: pipe.load_lora_weights(rain, adapter_name="late", load_into_transformer_2=True),
        lambda pipe: pipe.set_adapters(["kite", "rain", "late"], [0.5, -1.0, 2.0]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.load_lora_weights(kite, adapter_name="rain", hotswap=True),
        lambda pipe: pipe.delete_adapters("kite"),
        lambda pipe: pipe.set_adapters("late"),
        lambda pipe: pipe.unload_lora_weights(),
    ]
    before = sample(theirs)
    for number, step in enumerate(steps):
        step(ours), step(theirs)
        expected = sample(theirs)
        assert relative_error(sample(ours), expected) < EXACT < relative_error(before, expected) / 100, number
        assert ours.get_list_adapters() == theirs.get_list_adapters()
        before = expected
    for attempt in (lambda: ours.fuse_lora(), lambda: ours.transformer.set_adapter("kite")):
        with pytest.raises(WanSprintError, match=r"fused already|no adapter named kite"):
            attempt()


def random_step(rng, names, files):
    """Gives a call of one of diffusers' methods that is valid with these adapters, as its name and its arguments."""
    some = rng.sample(names, rng.randint(1, len(names))) if names else []
    new = rng.choice([name for name in "abcd" if name not in names] or [None])
    steps = [("load_lora_weights", {"pretrained_model_name_or_path_or_dict": rng.choice(files), "adapter_name": new})]
    steps *= 3 if new else 0
    if names:
        weights = [rng.choice([1.0, 0.5, -1.0]) for _ in some]
        steps += [("set_adapters", {"adapter_names": some, "adapter_weights": weights})] * 2
        steps += [("delete_adapters", {"adapter_names": some[:1]})] * 2
        steps += [("disable_lora", {}), ("enable_lora", {}), ("enable_lora", {}), ("unload_lora_weights", {})]
    return rng.choice(steps)


@pytest.mark.parametrize("seed", cases(range(40), in_ci=[0, 1]))
def test_a_random_walk_through_diffusers_methods_stays_with_peft(folder, seed):
    """The files change different layers, since PEFT keeps for each layer which adapters are on."""
    rng, ours, theirs = random.Random(seed), optimized(load(folder), None), load(folder)
    files, walk = [folder / f"{name}.safetensors" for name in ("kite", "rain", "ffn", "block_1")], []
    for _ in range(20):
        names = sorted(theirs.get_list_adapters().get("transformer", []))
        method, arguments = random_step(rng, names, files)
        walk.append((method, *arguments.values()))
        for pipe in (ours, theirs):
            getattr(pipe, method)(**arguments)
        inputs = {"attention_kwargs": {"scale": rng.choice([1.0, 1.0, 0.5])}}
        assert relative_error(call(ours.transformer, **inputs), call(theirs.transformer, **inputs)) < EXACT, walk
        assert ours.get_list_adapters() == theirs.get_list_adapters(), walk


@pytest.mark.parametrize("settings", [EAGER, ONLY_FUSE], ids=["our blocks", "only fused"])
def test_the_scale_in_attention_kwargs_holds_for_that_call(folder, settings):
    kite = folder / "kite.safetensors"
    ours, theirs = optimized(load(folder), (kite, (1, 0)), settings), load(folder)
    first = sample(ours)
    theirs.load_lora_weights(kite)
    for scale in (0.5, 0.0):
        inputs = {"attention_kwargs": {"scale": scale}}
        assert relative_error(sample(ours, **inputs), sample(theirs, **inputs)) < EXACT
    assert relative_error(sample(ours, **inputs), first) > 0.01
    assert torch.equal(sample(ours), first)


def test_ctrl_c_in_set_loras_leaves_the_loras_as_they_were(folder, lightx2v, monkeypatch):
    pipe = optimized(load(folder), lightx2v)
    before = sample(pipe)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipe.transformer_2.blocks[1], "get_parameter", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        set_loras(pipe, folder / "kite.safetensors")
    assert torch.equal(sample(pipe), before)
    assert pipe.get_active_adapters() == ["lightx2v"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_that_would_undo_an_edit_of_two_rows_is_refused(folder, when):
    model = transformer(folder)
    if when == "after":
        optimized(model, None, ONLY_FUSE)
    model.blocks[1].ffn.net[2].weight.data[1:3] *= 4
    if when == "before":
        optimized(model, None)
    edited = call(model)
    with pytest.raises(WanSprintError, match=r"cannot change.*blocks.1.ffn.net.2.weight"):
        set_loras(model, folder / "kite.safetensors")
    assert torch.equal(call(model), edited)


def test_optimizes_loras_stay_beside_a_requests_own_and_have_names(folder, lightx2v, caplog):
    pipe, kite = optimized(load(folder), lightx2v), folder / "kite.safetensors"
    first = sample(pipe)
    pipe.load_lora_weights(kite, adapter_name="request")
    assert pipe.get_active_adapters() == ["lightx2v", "request"]
    pipe.set_adapters(["lightx2v", "request"], [None, 0.5])
    assert relative_error(sample(pipe), sample(optimized(load(folder), [lightx2v, (kite, (0.5, 0))]))) < EXACT
    pipe.delete_adapters("request")
    assert torch.equal(sample(pipe), first)
    pipe.transformer.set_adapters([])
    assert "does not name lightx2v" in caplog.text


@pytest.mark.parametrize("offload", OFFLOADS)
def test_a_change_reaches_offloaded_weights(device, folder, lightx2v, offload):
    pipe, kite = optimized(load(folder), lightx2v, EAGER_FP8, device=device).to("cpu"), folder / "kite.safetensors"
    OFFLOADS[offload](pipe, device)
    for loras in (kite, lightx2v):
        set_loras(pipe, loras)
        assert torch.equal(sample(pipe), sample(optimized(load(folder), loras, EAGER_FP8, device=device)))


def test_vaces_own_layers_change_too(tmp_path):
    model, inputs = variant("vace")
    model.save_pretrained(tmp_path)
    layers = ("vace_blocks.0.before_proj", "vace_blocks.1.self_attn.o")
    save_file({f"{layer}.diff": torch.eye(256) for layer in layers}, lora := tmp_path / "lora.safetensors")
    optimized(model, None, source=tmp_path)
    plain = call(model, **inputs)
    set_loras(model, lora)
    assert torch.equal(call(model, **inputs), call(optimized(variant("vace")[0], lora), **inputs))
    assert relative_error(call(model, **inputs), plain) > 0.01


def test_the_source_may_be_a_hub_id_a_subfolder_or_one_file(folder, tmp_path, monkeypatch):
    kite, repository = folder / "kite.safetensors", tmp_path / "models--studio--wan"
    shutil.copytree(folder / "transformer_2", repository / "snapshots" / ("0" * 40) / "transformer_2")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    from_hub = diffusers.WanTransformer3DModel.from_pretrained(
        "studio/wan", subfolder="transformer_2", cache_dir=tmp_path, local_files_only=True
    )
    save_file(random_wan.model(TINY, 1, torch.float32), single := tmp_path / "wan.safetensors")
    for model, source in ((from_hub, None), (transformer(folder), None), (bare(), single)):
        plain = call(model)
        optimized(model, kite, source=source).unload_lora()
        assert relative_error(call(model), plain) < EXACT


def test_without_the_source_a_change_is_an_error_that_says_why_and_nothing_changes(folder, tmp_path):
    kite = folder / "kite.safetensors"
    gone, changed = (
        transformer(shutil.copytree(folder / "transformer_2", tmp_path / name / "transformer_2").parent)
        for name in "ab"
    )
    models = {
        "diffusers has no record": bare(),
        "a is gone": gone,
        "is not what the model had": changed,
        "changed before optimize, as by fuse_lora": fused_by_diffusers(load(folder), kite, 1.0).transformer,
    }
    for model in models.values():
        optimized(model, kite)
    shutil.rmtree(tmp_path / "a"), shutil.rmtree(tmp_path / "b")
    shutil.copytree(folder / "transformer", tmp_path / "b/transformer_2")
    for cause, model in models.items():
        before = call(model)
        for attempt in (model.unload_lora, model.disable_lora, lambda model=model: set_loras(model)):
            with pytest.raises(WanSprintError, match=f"cannot change.*{cause}"):
                attempt()
        assert torch.equal(call(model), before)
    (model := optimized(bare(), None)).unload_lora()  # which has nothing to take off
    assert model.active_adapters() == []


def test_a_bad_lora_changes_neither_expert(folder, models, lightx2v):
    pipe = optimized(load(folder), lightx2v)
    before = sample(pipe)
    with pytest.raises(WanSprintError, match=r"is for Wan 1\.3B"):
        set_loras(pipe, [folder / "kite.safetensors", (models / "loras/for_1.3b.safetensors", (0, 1))])
    assert torch.equal(sample(pipe), before)
    with pytest.raises(WanSprintError, match=r"has not been through wansprint\.optimize"):
        set_loras(bare())


def test_a_change_that_is_cut_short_goes_on_and_a_lora_file_may_be_overwritten(folder, tmp_path, monkeypatch):
    file = shutil.copy(folder / "kite.safetensors", tmp_path / "upload.safetensors")
    model = optimized(transformer(folder), file)
    first, twin = call(model), copy.deepcopy(optimized(transformer(folder), file, ONLY_FUSE))
    file.write_bytes((folder / "rain.safetensors").read_bytes())
    model.disable_lora()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.blocks[1], "get_parameter", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        call(model)
    model.enable_lora()
    assert torch.equal(call(model), first)
    twin.unload_lora()
    assert torch.equal(call(twin), call(transformer(folder)))


def test_stock_blocks_still_take_pefts_layers(folder, caplog):
    kite, rain = folder / "kite.safetensors", folder / "rain.safetensors"
    pipe = optimized(load(folder), kite, ONLY_FUSE)
    first = sample(pipe)
    with pytest.raises(WanSprintError, match="fused already"):
        pipe.unfuse_lora()
    pipe.load_lora_weights(rain)
    assert relative_error(sample(pipe), first) > 0.005
    with pytest.raises(WanSprintError, match="PEFT's layers"):
        set_loras(pipe)
    pipe.unload_lora_weights()
    assert torch.equal(sample(pipe), first) and "The fused ones stay" in caplog.text
    set_loras(optimized(pipe, rain))
    assert relative_error(sample(pipe), sample(load(folder))) < EXACT

    pipe = fused_by_diffusers(optimized(load(folder), (kite, (1, 0)), ONLY_FUSE), rain, 1.0)
    with pytest.raises(WanSprintError, match="fuse_lora has changed the model"):
        set_loras(pipe)
