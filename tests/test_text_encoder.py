"""Optimize's clip and Quantize Text Encoder, on a tiny random UMT5 and on the trained google/flan-t5-small."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from studio import mentions, through

from harness.client import PromptError
from harness.graph import Graph
from wansprint.util.quality import relative_error

pytestmark = pytest.mark.core

PROMPTS = [
    "A white dragon warrior stands in the rain, and the camera slowly circles him.",
    "Two cats in boxing gloves fight on a spotlit stage, cinematic lighting, 35mm film, shallow depth of field",
    "blurry, overexposed, static, subtitles, worst quality, JPEG artifacts, extra fingers, walking backwards",
    "snow",
]
FAMILY_KEY = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"


def is_linear(name, tensor):
    return tensor.ndim == 2 and ".block." in name and "bias" not in name and name != FAMILY_KEY


def write(models, name, tensors, config):
    """An fp16 file and an fp8_scaled one. Gives the linear layers' bytes in fp16."""
    tensors = {key: t.half() if t.is_floating_point() else t for key, t in tensors.items()}
    scaled = {**tensors, "scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    linears = {key: t.float() for key, t in tensors.items() if is_linear(key, t)}
    for key, weight in linears.items():
        scale = scaled[key.removesuffix("weight") + "scale_weight"] = weight.abs().max() / 448
        scaled[key] = (weight / scale).to(torch.float8_e4m3fn)
    for kind, content in (("fp16", tensors), ("fp8_scaled", scaled)):
        save_file(content, models / f"text_encoders/{name} {kind}.safetensors", {"config": json.dumps(config)})
    return 2 * sum(weight.numel() for weight in linears.values())


@pytest.fixture(scope="module")
def umt5(models):
    path = models / "text_encoders/tiny_umt5.safetensors"
    with safe_open(path, "pt") as file:
        return write(models, "umt5", load_file(path), json.loads(file.metadata()["config"]))


@pytest.fixture(scope="module")
def flan(models):
    try:
        weights, pieces, config = (
            Path(hf_hub_download("google/flan-t5-small", name))
            for name in ("model.safetensors", "spiece.model", "config.json")
        )
    except OSError as error:
        pytest.skip(f"google/flan-t5-small cannot be downloaded: {error}")
    tensors = {key: t for key, t in load_file(weights).items() if key.startswith(("encoder.", "shared."))}
    tensors["spiece_model"] = torch.tensor(list(pieces.read_bytes()), dtype=torch.uint8)
    sizes = {
        k: v for k, v in json.loads(config.read_bytes()).items() if k.startswith(("d_", "num_", "vocab", "model_type"))
    }
    return write(models, "flan", tensors | {FAMILY_KEY: torch.zeros(10240, 1)}, sizes)


def int8(graph, clip):
    return graph.add("WanSprintQuantizeTextEncoder", "int8", clip=clip)


def optimized(graph, clip):
    return [graph.optimize(graph.load("fp16.safetensors"), "optimize", clip=clip)[0], 3]


def encode(studio, name, chain, text=PROMPTS[0]):
    """The tokens' embeddings, without the padding, and the result."""
    graph = Graph()
    clip = graph.add("HarnessTinyTextEncoder", "loader", clip_name=f"{name}.safetensors", type="wan", device="default")
    path = studio.base / f"embedding {len(list(studio.base.glob('embedding *')))}"
    graph.add("HarnessEncode", "encode", clip=through(chain, graph, clip), text=text, file=str(path))
    result, [embedding] = studio.run(graph), load_file(path)["embedding"]
    return embedding[embedding.any(1)], result


@pytest.mark.parametrize("kind", ["fp16", pytest.param("fp8_scaled", marks=pytest.mark.long)])
def test_trained_weights_keep_a_cosine_of_0_999_in_half_the_memory(studio, flan, kind):
    for text in PROMPTS:
        reference, _ = encode(studio, f"flan {kind}", [], text)
        embedding, result = encode(studio, f"flan {kind}", [int8], text)
        original, _ = encode(studio, "flan fp16", [], text)
        cosines = torch.cosine_similarity(embedding, reference)
        file_alone = torch.cosine_similarity(reference, original).min()
        print(f"{kind}: least cosine of a token {cosines.min():.5f}; the file alone against fp16 {file_alone:.5f}")
        assert cosines.min() >= 0.999
        assert not torch.equal(embedding, reference)
    assert result.output("encode")["linear"][0] / flan == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("kind", ["fp16", "fp8_scaled"])
def test_it_offloads_and_leaves_its_input_as_it_was(studio, umt5, kind):
    before, _ = encode(studio, f"umt5 {kind}", [])
    first, result = encode(studio, f"umt5 {kind}", [int8])
    assert 0 < relative_error(first, before) < 0.05
    assert result.output("encode")["loaded"][0] > 0 == result.output("encode")["offloaded"][0]
    assert mentions(result.text("int8"), "INT8", 7, "layers")
    assert torch.equal(encode(studio, f"umt5 {kind}", [])[0], before)
    twice = [int8, lambda graph, clip: graph.add("WanSprintQuantizeTextEncoder", clip=clip)]
    assert torch.equal(encode(studio, f"umt5 {kind}", twice)[0], first)
    assert "memory leak" not in studio.log


@pytest.mark.parametrize("kind", ["fp16", "fp8_scaled"])
@pytest.mark.parametrize("name", ["umt5", "flan"])
def test_through_optimize_it_gives_stocks_embeddings_and_loads_no_more_than_its_layers_in_the_file(
    request, studio, name, kind
):
    in_fp16 = request.getfixturevalue(name)
    embedding, result = encode(studio, f"{name} {kind}", [optimized])
    assert torch.equal(embedding, encode(studio, f"{name} {kind}", [])[0])
    assert result.output("encode")["loaded"][0] / in_fp16 == pytest.approx(1 if kind == "fp16" else 0.5, abs=0.02)


def test_int8_holds_before_optimize_and_after_it(studio, umt5):
    alone, before, after = (
        encode(studio, "umt5 fp16", chain)[0] for chain in ([int8], [int8, optimized], [optimized, int8])
    )
    assert torch.equal(before, alone) and torch.equal(after, alone)


def test_a_lora_on_the_encoder_applies_before_and_after(studio, models, umt5):
    layer, generator = "text_encoders.umt5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wo", torch.Generator()
    save_file({f"{layer}.diff": torch.randn(4096, 32, generator=generator) / 4}, models / "loras/encoder.safetensors")

    def lora(graph, clip):
        strengths = {"strength_model": 0.0, "strength_clip": 1.0}
        model = graph.load("fp16.safetensors")
        return [graph.add("LoraLoader", model=model, clip=clip, lora_name="encoder.safetensors", **strengths)[0], 1]

    reference, before, after, without = (
        encode(studio, "umt5 fp16", chain)[0] for chain in ([lora], [lora, int8], [int8, lora], [int8])
    )
    assert torch.equal(before, after)
    assert relative_error(encode(studio, "umt5 fp16", [optimized, lora])[0], reference) < 2e-3
    assert relative_error(before, reference) < 0.05 < relative_error(without, reference) / 2


def test_stock_clip_save_writes_its_weights(cpu, models, umt5):
    if cpu.comfyui_version < (0, 30):
        pytest.skip("this ComfyUI's CLIPSave reads the module, and not the patcher")
    graph = Graph()
    clip = graph.add("HarnessTinyTextEncoder", clip_name="umt5 fp16.safetensors", type="wan", device="default")
    graph.add("CLIPSave", clip=int8(graph, clip), filename_prefix="clip")
    cpu.run(graph)
    name = "encoder.block.0.layer.0.SelfAttention.q.weight"
    saved = load_file(next((cpu.base / "output").glob("clip_umt5xxl*")))
    assert torch.equal(saved[name], load_file(models / "text_encoders/umt5 fp16.safetensors")[name])


def test_another_kind_of_encoder_is_refused_by_int8_and_passes_through_optimize(cpu, models):
    save_file(
        {"text_model.encoder.layers.0.mlp.fc1.weight": torch.zeros(3072, 768)}, models / "text_encoders/l.safetensors"
    )
    graph = Graph()
    graph.add(
        "PreviewAny", source=int8(graph, graph.add("CLIPLoader", clip_name="l.safetensors", type="stable_diffusion"))
    )
    with pytest.raises(PromptError, match=r"node int8: .*UMT5.*SD1Clip"):
        cpu.run(graph)
    graph = Graph()
    clip = graph.add("CLIPLoader", clip_name="l.safetensors", type="stable_diffusion")
    graph.add("PreviewAny", "stock", source=clip)
    graph.add("PreviewAny", "ours", source=optimized(graph, clip))
    result = cpu.run(graph)
    assert result.text("ours") == result.text("stock")
    assert mentions(result.text("optimize"), "passed on as it is", "SD1Clip")
