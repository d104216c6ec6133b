"""Little memory, on a real server: streaming, splitting, limits, and what stays behind."""

import itertools
import time

import pytest
from studio import attention, compile_, fuse, mentions, patch, quantize, stock

from harness.client import PromptError

pytestmark = pytest.mark.core

CHAINS = {
    "fused": [],
    "eager": [quantize()],
    "INT8": [quantize(format="int8")],
    "compiled": [quantize(), compile_()],
    "split": [quantize(), patch("guide")],
    "skipping": [quantize(), patch("skip a block")],
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_streamed_weights_give_the_same_latents(studio, chain):
    chain, settings = [fuse("lightx2v", 0.1, "fuse"), *chain], {"model": "fp8_scaled", "steps": 3, "cfg": 2.0}
    reference = studio.sample(chain, **settings)
    for budget in ([patch("half the memory")], [patch("no weights kept")], []):
        assert studio.sample([*chain, *budget], **settings).distance(reference) == 0


@pytest.mark.smoke
@pytest.mark.parametrize("patches", [[], [patch("attn2_patch")]], ids=["whole", "split"])
def test_with_no_room_blocks_run_in_chunks_and_groups_and_say_so(studio, patches):
    chain, size = [quantize(keep_blocks="0-2"), attention("exact"), *patches], (448, 448, 9)
    lean = studio.sample([*chain, patch("no room")], size=size)
    assert lean.distance(studio.sample(patches, size=size)) < studio.rounding
    assert mentions(lean.text("quantize"), "2,048 tokens", "1 head")
    assert "Even so, memory is" in lean.text("quantize")
    assert "at a time" not in studio.sample(chain, size=size).text("quantize")


@pytest.mark.parametrize("chain", [[], [quantize(format="int8")]], ids=["fused", "INT8"])
def test_a_device_that_cannot_hold_fp8_runs_an_fp8_file(studio, models, chain):
    """As Apple's cannot. The file gets a name of its own, since a loaded one has been looked at already."""
    if not (copy := models / "diffusion_models/fp8_as_bytes.safetensors").exists():
        copy.write_bytes((models / "diffusion_models/fp8_scaled.safetensors").read_bytes())
    reference = studio.sample([fuse("lightning"), *chain], model="fp8_scaled")
    try:
        video = studio.sample([patch("no FP8 dtype"), fuse("lightning", node="fuse"), *chain], model="fp8_as_bytes")
    finally:
        studio.sample([patch("the FP8 dtype")])
    assert video.distance(reference) < (0.01 if chain else 0.03)
    assert chain or mentions(video.text("fuse"), 30, "own format")


@pytest.mark.compiles  # The Compile node starts one in the background, before the sampler sees the size.
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"size": (16_400, 16, 1)}, "2,050 latent columns, and WanSprint's limit is 2,048"),
        ({"size": (16, 16, 16_385)}, "4,097 latent frames"),
        ({"size": (16, 16, 1), "batch": 2049}, "2,049 samples in its batch"),
        ({"size": (1024, 1024, 2049)}, "2,101,248 tokens, and WanSprint's limit is 2,097,152"),
    ],
)
def test_a_size_past_the_limit_is_refused_before_a_compile_ends_or_a_load_starts(cpu, cache, settings, cause):
    before, logged = set(cache.iterdir()), len(cpu.log)
    with pytest.raises(PromptError, match=f"This video has {cause}"):
        cpu.sample([compile_(options='{"max_fusion_size": 5}')], **settings)
    assert set(cache.iterdir()) == before
    assert "Requested to load" not in cpu.log[logged:]


def test_a_size_that_no_split_can_fit_is_refused_unless_it_is_sampled_in_windows(cpu):
    small, size = [quantize(), patch("a device of 1 MiB")], (128, 128, 33)
    with pytest.raises(PromptError, match=r"576 tokens.*2.2 MiB.*1.0 MiB"):
        cpu.sample(small, size=size)
    settings = {"context_schedule": "standard_static", "context_stride": 1, "closed_loop": False}
    settings |= {"context_length": 9, "context_overlap": 4, "fuse_method": "pyramid", "freenoise": False}
    windows = stock("WanContextWindowsManual", **settings, retain_first_frame=False, split_conds_to_windows=False)
    assert cpu.sample([*small, windows], size=size).distance(cpu.sample([quantize(), windows], size=size)) == 0


def test_running_out_of_memory_is_named_and_the_next_prompt_works(studio):
    chain = [fuse("lightning"), quantize(), compile_(), patch("no weights kept")]
    reference = studio.sample(chain)
    with pytest.raises(PromptError, match=r"out of memory|can't allocate memory"):
        studio.sample([*chain, patch("out of memory")])
    assert studio.sample(chain).distance(reference) == 0


def test_a_block_that_runs_out_of_memory_runs_again_and_then_in_smaller_pieces(studio):
    chain, size = [quantize(keep_blocks="0-2"), patch("no weights kept")], (448, 448, 9)
    stock = studio.sample([], size=size)
    video = studio.sample([*chain, patch("out of memory in attention, once")], size=size)
    assert video.distance(stock) < studio.rounding
    assert not mentions(video.warnings("quantize"), "Memory")
    video = studio.sample([*chain, patch("out of memory in attention, twice")], size=size)
    assert video.distance(stock) < studio.rounding
    assert mentions(video.warnings("quantize"), "Memory", "tokens")
    with pytest.raises(PromptError, match="out of memory"):
        studio.sample([*chain, patch("out of memory in attention")], size=size)
    assert mentions(studio.log, "Memory", "smallest", "Close other programs")


@pytest.mark.long
def test_ram_and_vram_stay_flat_over_200_prompts(studio):
    def after_free():
        studio.request("/free", {"unload_models": True, "free_memory": True})
        time.sleep(1.5)
        [device, *_] = studio.request("/system_stats")["devices"]
        vram = device["torch_vram_total"] - device["torch_vram_free"] if device["type"] == "cuda" else 0
        ram = studio.process.memory_info()
        return ram.rss - getattr(ram, "shared", 0), vram

    loras, models = itertools.cycle(["lightx2v", "lightning", "no_modulation"]), itertools.cycle(["fp16", "fp8_scaled"])
    levels = []
    for run in range(200):
        chain = [fuse(next(loras), 0.5 + run / 200), quantize(), compile_(), attention("auto")]
        chain += [patch("half the memory")] * (run % 5 == 0)
        studio.sample(
            chain, model=next(models), size=(32 + 16 * (run % 7), 32, 1 + 4 * (run % 3)), steps=1, prompt_tokens=64
        )
        if run % 25 == 24:
            levels.append(after_free())
    print([(ram >> 20, vram >> 20) for ram, vram in levels])
    ram, vram = zip(*levels, strict=True)
    # One model is 5 MiB, so a leak of a tenth of one in each prompt would show.
    assert min(ram[-2:]) - max(ram[:2]) < 60 << 20
    assert vram[-1] - vram[0] < 1 << 20
