"""Every format of model file goes through Fuse, Quantize and Compile."""

import pytest
import torch
from cases import cases
from safetensors.torch import load_file, save_file
from studio import beside_8_bits, compile_, fuse, loader, mentions, patch, quantize, stock_lora, through

from harness.client import PromptError
from harness.formats import by_kitchen, in_comfy_format, older_fp8, write_gguf
from harness.graph import Graph
from harness.random_wan import TINY

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PREFIX = "model.diffusion_model."
INT8 = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


def cast(dtype, prefix=""):
    return lambda tensors: ({prefix + name: tensor.to(dtype) for name, tensor in tensors.items()}, {})


def older(*settings, prefix=""):
    return lambda tensors: ({prefix + name: t for name, t in older_fp8(tensors, *settings).items()}, {})


# How to write the file, and the loader's weight_dtype.
FORMATS = {
    "fp32": (cast(torch.float32), "default"),
    "bf16 with a prefix": (cast(torch.bfloat16, PREFIX), "default"),
    "fp16 with a prefix": (cast(torch.float16, PREFIX), "default"),
    "fp16 loaded as e4m3": (cast(torch.float16), "fp8_e4m3fn"),
    "plain e4m3": (cast(E4M3), "default"),
    "plain e5m2 with a prefix": (cast(E5M2, PREFIX), "fp8_e5m2"),
    "fp8_scaled": (older(E4M3, (), False), "default"),
    "fp8_scaled with input scales": (older(E4M3, (1,), True), "default"),
    "fp8_scaled in e5m2": (older(E5M2, (1,), False), "default"),
    "fp8_scaled with a prefix": (older(E4M3, (), False, prefix=PREFIX), "default"),
    "comfy_quant": (lambda t: in_comfy_format(t, {"format": "float8_e4m3fn"}, False), "default"),
    "_quantization_metadata": (lambda t: in_comfy_format(t, {"format": "float8_e4m3fn"}, True), "default"),
    "INT8 ConvRot": (lambda t: in_comfy_format(t, INT8, False), "default"),
    "NVFP4": (lambda t: in_comfy_format(t, {"format": "nvfp4"}, True), "default"),
}


def loaded_bytes(studio, model, *chain):
    graph = Graph()
    graph.add("HarnessLoadedBytes", "bytes", model=through(chain, graph, model(graph)))
    announced, loaded = studio.run(graph).output("bytes")["bytes"]
    assert announced == loaded
    return loaded


@pytest.fixture(scope="module")
def fp16(models):
    return load_file(models / "diffusion_models/fp16.safetensors")


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_goes_through_fuse_quantize_and_compile(studio, models, fp16, name):
    write, weight_dtype = FORMATS[name]
    if "INT8" in name and studio.comfyui_version < (0, 30):
        pytest.skip("this ComfyUI is older than that format")
    tensors, metadata = write(fp16)
    save_file(tensors, models / f"diffusion_models/{name}.safetensors", metadata)
    model = loader("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype=weight_dtype)
    # Stock may round the activations of a quantized layer too. The next test has the exact reference.
    rounding = 0.02 if "INT8" in name else studio.rounding * (16 if "bf16" in name else 4)
    if "loaded as" in name:  # with dynamic VRAM, stock and WanSprint each round the file in their own way
        rounding = 0.06
        assert_blocks_take(8, studio, model, fp16)
    assert studio.sample([compile_()], model=model).distance(studio.sample([], model=model)) < rounding

    # Stock rounds a LoRA into the file's own codes. Its bypass loader adds it exactly, beside them.
    def bypass(graph, link):
        return graph.add("LoraLoaderBypassModelOnly", model=link, lora_name="lightning.safetensors", strength_model=2)

    # Not beside INT8, whose second feed-forward layer ComfyUI 0.33 multiplies with itself.
    reference = studio.sample([bypass], model="fp16" if "INT8" in name else model)
    assert studio.sample([], model=model).distance(reference) > 0.15
    for chain in ([compile_()], [quantize(), compile_()]):
        assert studio.sample([fuse("lightning", 2.0), *chain], model=model).distance(reference) < 0.06


@pytest.mark.parametrize(("name", "format", "bits"), [("INT8 ConvRot", INT8["format"], 8), ("NVFP4", "nvfp4", 4.5)])
def test_rotated_and_packed_codes_keep_their_values_and_their_size(studio, models, fp16, name, format, bits):
    if "INT8" in name and studio.comfyui_version < (0, 30):
        pytest.skip("this ComfyUI is older than that format")
    tensors, metadata = FORMATS[name][0](fp16)
    save_file(tensors, models / f"diffusion_models/small {name}.safetensors", metadata)
    model = loader("UNETLoader", unet_name=f"small {name}.safetensors", weight_dtype="default")
    assert_blocks_take(bits, studio, model, fp16)
    decoded = {key: weight.dequantize().contiguous() for key, weight in by_kitchen(fp16, format).items()}
    save_file(fp16 | decoded, models / f"diffusion_models/decoded {name}.safetensors")
    reference = studio.sample([stock_lora("lightning")], model=f"decoded {name}")
    assert studio.sample([fuse("lightning"), compile_()], model=model).distance(reference) < 4 * studio.rounding
    assert studio.sample([fuse("lightning"), quantize(format="int8")], model=model).distance(reference) < 0.015
    as_it_is = studio.sample([quantize(format="int8")], model=model)
    assert as_it_is.distance(studio.sample([], model=f"decoded {name}")) < 0.015


def as_in_file(graph, model):
    return graph.add("HarnessMultiplyAsInFile", model=model)


def with_fast_nvfp4(graph, model):
    return graph.add("HarnessQuantizeWithFastest", "quantize", model=as_in_file(graph, model), kernel="kitchen_nvfp4")


@pytest.mark.parametrize("last", [[], pytest.param([compile_()], marks=pytest.mark.long)], ids=["eager", "compiled"])
def test_nvfp4_that_the_host_multiplies_faster_keeps_its_format_in_our_blocks(studio, models, fp16, last):
    """One layer of the file is in 16 bits, as the sensitive ones are in published files."""
    if last and "--cpu" in studio.flags and torch.__version__ >= "2.16":
        pytest.skip("comfy-kitchen's stand-in for NVFP4 fails on this torch's CPU, and no patch reaches the compile")
    spared = "blocks.1.cross_attn.k.weight"
    tensors, metadata = in_comfy_format(
        {name: t for name, t in fp16.items() if name != spared}, {"format": "nvfp4"}, False
    )
    save_file(tensors | {spared: fp16[spared]}, models / "diffusion_models/mixed NVFP4.safetensors", metadata)
    decoded = {key: weight.dequantize().contiguous() for key, weight in by_kitchen(fp16, "nvfp4").items()}
    save_file(fp16 | decoded | {spared: fp16[spared]}, models / "diffusion_models/decoded mix.safetensors")
    model = loader("UNETLoader", unet_name="mixed NVFP4.safetensors", weight_dtype="default")
    for loras in ([], [stock_lora("lightning")]):
        reference = studio.sample(loras, model="decoded mix")
        stock = studio.sample([*loras, as_in_file], model=model)
        ours = studio.sample([*loras, with_fast_nvfp4, *last], model=model)
        print(stock.distance(reference), ours.distance(reference))
        assert 0.5 < ours.distance(reference) / stock.distance(reference) < 1.25
        assert mentions(ours.text("quantize"), "NVFP4", "29 layers", "Any other has INT8")
        assert (ours.codes, bool(last) and ours.graphs("compile").backend) == ([], bool(last) and "aoti")
    kept = sum(t.numel() for name, t in fp16.items() if name.startswith("blocks") and t.ndim == 2 and name != spared)
    saved = loaded_bytes(studio, model, quantize()) - loaded_bytes(studio, model, with_fast_nvfp4)
    row_scales = 4 * (TINY.blocks * (9 * TINY.width + TINY.feed_forward) - TINY.width)
    assert saved == pytest.approx(kept * 7 / 16 + row_scales + beside_8_bits(TINY) * 29 / 30, rel=0.01)
    short = studio.sample([*loras, with_fast_nvfp4, *last, patch("half a MiB short")], model=model)
    assert short.distance(ours) == 0


def test_a_smoothed_file_is_refused(cpu, models, fp16):
    if cpu.comfyui_version < (0, 30):
        pytest.skip("this ComfyUI is older than that format")
    tensors, metadata = FORMATS["NVFP4"][0](fp16)
    tensors["blocks.1.ffn.0.pre_quant_scale"] = torch.full((256,), 2.0)
    save_file(tensors, models / "diffusion_models/smoothed.safetensors", metadata)
    with pytest.raises(PromptError, match=r"node quantize: blocks.1.ffn.0 has a pre_quant_scale"):
        cpu.sample([quantize()], model="smoothed")


def assert_blocks_take(bits, studio, model, fp16):
    weights = sum(t.numel() for name, t in fp16.items() if name.startswith("blocks") and t.ndim == 2)
    in_8_bits = loaded_bytes(studio, model, quantize()) - beside_8_bits(TINY)
    saved = in_8_bits - loaded_bytes(studio, model, fuse("lightning"), compile_())
    assert 8 - 8 * saved / weights == pytest.approx(bits, abs=0.15)


def gguf_file(models, fp16, kind):
    """Also writes what it decodes to, for stock ComfyUI."""
    path = models / f"diffusion_models/{kind}.gguf"
    if not path.exists():
        save_file(write_gguf(path, fp16, kind), path.with_suffix(".safetensors"))
    return path.name


def check_gguf(studio, loader_node, models, fp16, kind):
    model = loader(loader_node, unet_name=gguf_file(models, fp16, kind))
    reference = studio.sample([stock_lora("no_modulation")], model=kind)
    # ComfyUI-GGUF decodes in fp16.
    rounding = 4 * max(studio.rounding, 5e-4 * (loader_node == "UnetLoaderGGUF"))
    assert studio.sample([fuse("no_modulation")], model=model).distance(reference) < rounding
    assert studio.sample([fuse("no_modulation"), compile_()], model=model).distance(reference) < rounding
    assert studio.sample([fuse("no_modulation"), quantize(), compile_()], model=model).distance(reference) < 0.06
    assert studio.sample([], model=kind).distance(reference) > 0.1


GGUF_KINDS = ["Q8_0", "Q5_1", "Q4_0", "Q4_K", "Q6_K", "BF16"]


@pytest.mark.parametrize("kind", cases(GGUF_KINDS, in_ci=["Q8_0", "Q4_K", "BF16"]))
def test_gguf_goes_through_fuse_quantize_and_compile(studio, models, fp16, kind):
    check_gguf(studio, "HarnessLoadGguf", models, fp16, kind)


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_gguf_from_the_real_pack(with_packs, models, fp16, kind):
    check_gguf(with_packs, "UnetLoaderGGUF", models, fp16, kind)
    model = loader("UnetLoaderGGUF", unet_name=f"{kind}.gguf")
    plain = with_packs.sample([], model=model)
    theirs = with_packs.sample([stock_lora("lightning")], model=model)  # which leaves its LoRA on the tensors
    assert with_packs.sample([compile_()], model=model).distance(plain) < 4 * with_packs.rounding + 1e-3
    assert with_packs.sample([stock_lora("lightning"), compile_()], model=model).distance(theirs) < 0.015
    assert with_packs.sample([], model=model).distance(plain) == 0


def test_gguf_keeps_its_size_without_quantize(studio, models, fp16):
    assert_blocks_take(4.5, studio, loader("HarnessLoadGguf", unet_name=gguf_file(models, fp16, "Q4_K")), fp16)


def test_gguf_layers_without_room_for_fp8_stay_packed_and_give_the_same_latents(studio, models, fp16):
    model = loader("HarnessLoadGguf", unet_name=gguf_file(models, fp16, "Q4_K"))
    chain = [fuse("lightx2v"), quantize(), compile_()]
    whole = studio.sample(chain, model=model)
    assert "decoded in each step" not in whole.text("quantize")
    short, shorter = (studio.sample([*chain, patch(f"{n} MiB short")], model=model) for n in ("half a", "1.5"))
    assert (short.distance(whole), shorter.distance(whole)) == (0, 0)
    assert mentions(short.text("quantize"), "own format", "decoded")
    assert "do not fit" not in short.text("quantize")
    assert "do not fit" in shorter.text("quantize")
    assert studio.sample(chain, model=model).distance(whole) == 0


def test_a_gguf_model_can_be_merged(cpu, models, fp16):
    def merge(graph, model):
        return graph.add("ModelMergeSimple", model1=graph.load("low.safetensors"), model2=model, ratio=0.3)

    model = loader("HarnessLoadGguf", unet_name=gguf_file(models, fp16, "Q4_0"))
    reference = cpu.sample([stock_lora("lightning"), merge], model="Q4_0")
    assert cpu.sample([fuse("lightning"), merge], model=model).distance(reference) < cpu.rounding
