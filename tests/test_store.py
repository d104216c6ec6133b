"""The store that owns the weights, the table of formats, and what `optimize` gets from both."""

import copy
from dataclasses import replace
from unittest.mock import patch

import diffusers
import pytest
import torch
from pipelines import EIGHT_BITS, EXACT, bare, call
from safetensors.torch import load_file, save_file
from studio import mentions

from harness import formats, random_wan, tiny_pipelines
from harness.random_wan import TINY
from wansprint import WanSprintError, optimize, set_loras
from wansprint.kernels.matmul import MatmulKernel, Tokens, gelu
from wansprint.lora.delta import Delta
from wansprint.quant import table
from wansprint.quant.format import Format
from wansprint.quant.quantization import Quantization
from wansprint.util.quality import relative_error
from wansprint.weights.convert import convert
from wansprint.weights.plan import Residency, WeightPlan
from wansprint.weights.source import Patches, Tensors
from wansprint.weights.store import WeightStore

pytestmark = pytest.mark.core

EAGER = {"compile": None, "attention": None}
CHANGED = ["blocks.0.ffn.0.weight", "blocks.2.self_attn.q.weight", "blocks.1.norm3.bias"]


class Toy(Format):
    """A weight is its sign times the logarithm of its size, in steps of 1/16 octave below each column's peak."""

    name = "toy"
    text = "toy weights"
    kernels = (
        MatmulKernel(
            "toy",
            torch.int8,
            "a toy kernel",
            quantize=lambda x, weight, dtype, after_gelu: Tokens((gelu(x) if after_gelu else x).to(dtype)),
            scaled_multiply=lambda x, weight, bias, dtype: x.values @ Toy().expand(weight, dtype).T + bias,
            runs_on=bool,
        ),
    )

    def layout(self, shape):
        return {"weight": (shape, torch.int8), "peaks": (shape[1:], torch.float32)}

    def round(self, weight):
        peaks = weight.abs().amax(0)
        steps = (127 + 16 * (weight.abs() / peaks).log2()).round().clamp_min(0)
        return {"weight": (steps * weight.sign()).to(torch.int8), "peaks": peaks}

    def dequantize(self, parts, step=1):
        codes = parts["weight"][::step].float()
        return codes.sign() * ((codes.abs() - 127) / 16).exp2() * parts["peaks"]


def saved(model, folder):
    model.save_pretrained(folder)
    return diffusers.WanTransformer3DModel.from_pretrained(folder)


def test_a_new_format_is_one_class_and_one_row(device, models, tmp_path, request):
    table.FORMATS.append(Toy())
    request.addfinalizer(table.FORMATS.pop)
    lora, model, reference = models / "loras/lightning.safetensors", saved(bare(), tmp_path), bare()
    report = optimize(model, quantize="toy", device=device, **EAGER)
    assert report.quantize == "toy" and mentions(str(report), "toy weights")
    assert 1e-3 < relative_error(call(model), call(reference)) < 0.02
    set_loras(model, lora)
    optimize(reference, lora, quantize=None, device="cpu", **EAGER)
    assert 1e-3 < relative_error(call(model), call(reference)) < 0.02 < relative_error(call(bare()), call(reference))
    whole, streamed = (store_of(device, "toy", budget=budget) for budget in (1 << 30, 0))
    assert are_same(whole, streamed)


def store_of(device, kernel="int8_expanded", budget=1 << 30, patches=None, lazily=False, **settings):
    source = Tensors(random_wan.model(TINY, 1, torch.float16))
    store = WeightStore(
        source, WeightPlan(source.tensors, Quantization(kernel), torch.float32), device, patches, **settings
    )
    store.load(budget, lazily)
    return store


def patches_of(store, strength):
    generator = torch.Generator().manual_seed(0)
    diffs = {name: torch.randn(store.plan.tensors[name].shape, generator=generator) for name in CHANGED}
    return Patches({name: [Delta((diff,), strength=strength)] for name, diff in diffs.items()})


def are_same(store, other):
    def blocks(each):
        return [each.fetch([name for name in each.plan.tensors if name.startswith(f"blocks.{i}.")]) for i in range(3)]

    pairs = zip(*([weight for block in blocks(each) for weight in block] for each in (store, other)), strict=True)
    return all(torch.equal(ours.parts[name], theirs.parts[name]) for ours, theirs in pairs for name in theirs.parts)


@pytest.mark.usefixtures("upload_thread")
@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("share", [0, 0.7, 1])
def test_the_weights_are_the_same_however_they_came_to_be_where_they_are(device, share, lazily):
    first = store_of(device)
    store = store_of(device, budget=share * first.plan.size, lazily=lazily)
    assert store.is_whole == (share == 1)
    assert store.loaded_size <= max(share * first.plan.size, first.plan.size_of(first.plan.small))
    assert are_same(store, first)
    patches = patches_of(store, 0.01)
    assert store.update(patches, lazily) == set(CHANGED)
    changed = store_of(device, patches=patches)
    assert are_same(store, changed) and not are_same(store, first)
    before = store.loaded_size
    assert store.unload(1000) == before - store.loaded_size >= 1000 * (share > 0)
    assert are_same(store, changed)


@pytest.mark.usefixtures("upload_thread")
@pytest.mark.parametrize("share", [0, 0.7])
def test_blocks_that_are_converted_ahead_are_the_same_in_any_order(device, share):
    whole = store_of(device)
    store = store_of(device, budget=share * whole.plan.size, lazily=True)
    conversions = []
    with patch("wansprint.weights.store.convert", lambda *given: conversions.append(None) or convert(*given)):
        for turn, index in enumerate([0, 1, 2] * 3 + [1, 1, 0, 2]):
            names = [name for name in whole.plan.linears if name.startswith(f"blocks.{index}.")]
            conversions.clear()
            pairs = zip(store.fetch(names), whole.fetch(names), strict=True)
            assert all(torch.equal(a.parts[part], b.parts[part]) for a, b in pairs for part in b.parts)
            assert not conversions or turn not in (1, 2, 6, 7, 8)
            store.convert_ahead(lambda: False)


def test_smoothing_scales_are_remembered_for_the_same_loras_and_for_no_others(device):
    first = store_of(device, budget=0)
    name = CHANGED[0]

    def streamed(patches):
        store = WeightStore(first.source, first.plan, device, patches)
        store.load(0)
        was_known = store.conversion(name)[0].remembered is not None
        assert are_same(store, store_of(device, patches=patches))
        store.settle()
        return was_known

    patches = patches_of(first, 0.01)
    stronger = Patches({key: [replace(delta, strength=0.5)] for key, [delta] in patches.changes.items()})
    others = Patches({key: [Delta((-delta.factors[0],), strength=0.5)] for key, [delta] in patches.changes.items()})
    found = [streamed(each) for each in (patches, patches, stronger, others, others, None)]
    assert found == [False, True, False, False, True, False]


def test_a_change_that_is_cut_short_leaves_no_old_weight_in_use(device):
    def cancel_at_the_second():
        if next(answers, False):
            raise KeyboardInterrupt

    answers = iter([])
    store = store_of(device, check_cancel=cancel_at_the_second)
    patches, answers = patches_of(store, 0.01), iter([False, True])
    with pytest.raises(KeyboardInterrupt):
        store.update(patches)
    assert store.residency(CHANGED[0]) is Residency.READY and store.ready(CHANGED[0]) is None
    assert are_same(store, store_of(device, patches=patches))


def test_what_streaming_holds_is_not_asked_for_twice(device):
    store = store_of(device, budget=0)
    assert store.still_needs() == store.streaming_memory().held > 0
    store.fetch(["blocks.2.ffn.0.weight"], keep=True)
    assert 0 < store.still_needs() < store.streaming_memory().held
    assert store_of(device).still_needs() == 0


@pytest.mark.parametrize(
    ("settings", "quantize", "attention"),
    [
        ({"quality": "exact"}, None, "exact"),
        ({}, "int8", "auto"),
        ({"quality": "fastest"}, "int8", "sparse"),
        ({"quality": "exact", "quantize": "auto"}, "int8", "exact"),
        ({"quality": "fastest", "attention": "auto", "quantize": None}, None, "auto"),
    ],
)
def test_a_quality_sets_what_is_not_given(settings, quantize, attention):
    model = bare()
    assert optimize(model, compile=None, device="cpu", **settings).quantize == quantize
    assert model.blocks[0].state.engine.recipe.attention.mode == attention
    assert relative_error(call(model), call(bare())) < (EIGHT_BITS if quantize else EXACT)


def test_an_unknown_quality_is_refused():
    with pytest.raises(WanSprintError, match="quality is one of exact, balanced, fastest, not 'best'"):
        optimize(bare(), quality="best")


def from_file(tensors, folder):
    save_file(tensors, folder / "model.safetensors")
    bare().save_config(folder)
    file = folder / "model.safetensors"
    return diffusers.WanTransformer3DModel.from_single_file(file, config=str(folder), torch_dtype=torch.float32), file


@pytest.mark.parametrize("scales", [(), (-1, 1)], ids=["one scale", "row scales"])
@pytest.mark.parametrize(
    "settings",
    [{"quantize": None, "attention": None}, {"quality": "exact"}, {"quantize": "int8"}],
    ids=["stock blocks", "exact", "INT8"],
)
def test_an_fp8_file_gives_its_true_weights_and_takes_other_loras(device, models, tmp_path, scales, settings):
    fp16, lora = load_file(models / "diffusion_models/fp16.safetensors"), models / "loras/lightx2v.safetensors"
    stored, true = formats.unmarked(fp16, torch.float8_e4m3fn, scales, "scale_weight")
    (model, file), reference = from_file(stored, tmp_path), tiny_pipelines.transformer(TINY, 0, tensors=true)
    report = optimize(model, compile=None, source=file, device=device, **settings)
    limit = 0.015 if settings.get("quantize") else 100 * EXACT
    assert relative_error(call(model), call(reference)) < limit
    stays_fp8 = "quality" in settings and not scales
    if stays_fp8:
        assert report.bytes_after < 0.7 * report.bytes_before
    set_loras(model, lora)
    unchanged = call(reference)
    optimize(reference, lora, quantize=None, device="cpu", **EAGER)
    assert relative_error(call(model), call(reference)) < (0.04 if stays_fp8 else limit)
    assert relative_error(unchanged, call(reference)) > 0.1


def test_an_fp8_model_without_its_own_file_is_refused_and_left_whole(models, tmp_path):
    fp16 = load_file(models / "diffusion_models/fp16.safetensors")
    model, file = from_file(random_wan.fp8_scaled(fp16), tmp_path)
    for source in (None, models / "diffusion_models/tiny_i2v_high.safetensors"):
        with pytest.raises(WanSprintError, match=r"codes without their scales.*from_single_file.*as source"):
            optimize(model, source=source, **EAGER)
    optimize(model, source=file, device="cpu", **EAGER)
    assert relative_error(call(model), call(tiny_pipelines.transformer(TINY, 0, tensors=fp16).float())) < EIGHT_BITS


def test_int8_codes_are_refused_since_they_may_be_rotated(models, tmp_path):
    stored, _ = formats.unmarked(
        load_file(models / "diffusion_models/fp16.safetensors"), torch.int8, (), "weight_scale"
    )
    model, file = from_file({name: t.half() if t.dtype == torch.int8 else t for name, t in stored.items()}, tmp_path)
    save_file(stored, int8 := tmp_path / "int8.safetensors")
    with pytest.raises(WanSprintError, match="in a format that is not FP8"):
        optimize(model, source=int8, quantize=None, device="cpu", **EAGER)
    optimize(model, source=file, device="cpu", **EAGER)
    assert call(model).isfinite().all()


@pytest.mark.usefixtures("upload_thread")
def test_a_block_that_is_on_another_device_is_streamed_to_the_stores():
    """A tensor on the CPU does not count as on `cpu:0`, which so stands for a card."""
    model = bare()
    optimize(model, quantize="int8", device="cpu", **EAGER)
    store, names = model.blocks[0].state.store, model.blocks[0].state.engine.config.block_shapes
    at_home = [store.block(f"blocks.{index}.", names) for index in range(3)]
    store.move_to(torch.device("cpu", 0))
    for index in (0, 1, 2, 0, 2):
        streamed = store.block(f"blocks.{index}.", names)
        assert all(torch.equal(streamed[name], tensor) for name, tensor in at_home[index].items())
        assert streamed["ffn.0.weight"].data_ptr() != at_home[index]["ffn.0.weight"].data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["optimize", "to", "short at the call"])
def test_blocks_that_do_not_fit_are_streamed_with_the_same_result(models, tmp_path, monkeypatch, way):
    lora, settings = models / "loras/lightning.safetensors", {"quantize": "int8", **EAGER}
    whole, model = (saved(tiny_pipelines.transformer(replace(TINY, blocks=5), 1), tmp_path) for _ in range(2))
    optimize(whole, device="cuda", **settings)
    expected, size = call(whole), whole.blocks[0].flat.nbytes

    def free_memory(device):
        blocks = [block for block in model.blocks if hasattr(block, "flat")]
        return (
            spare + 2.5 * size - sum(size for block in blocks if block.flat.is_cuda) if device.type == "cuda" else 1e15
        )

    spare = 1 << 40 if way == "short at the call" else 6 << 30
    monkeypatch.setattr("wansprint.pipeline.transformer.free_memory", free_memory)
    optimize(model, device=None if way == "to" else "cuda", **settings)
    model.to("cuda")
    spare = min(spare, 6 << 30) if way != "short at the call" else 0
    assert torch.equal(call(model), expected)
    assert sum(block.flat.is_cuda for block in model.blocks) == {"optimize": 3, "to": 2, "short at the call": 0}[way]
    assert torch.equal(call(copy.deepcopy(model)), expected)
    for each in (whole, model):
        set_loras(each, lora)
    assert torch.equal(call(model), call(whole)) and not torch.equal(call(whole), expected)
