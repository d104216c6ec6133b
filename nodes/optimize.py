"""The nodes that make a model faster or smaller."""

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE
from comfy_api.latest import io

from ..wansprint.attention.choice import MODES, SPARSE_TOLERANCE
from ..wansprint.attention.guard import DENSE_TOLERANCE
from ..wansprint.compile.options import BACKENDS, PRESETS
from ..wansprint.engine.recipe import QUALITIES
from ..wansprint.forecast.plan import DEFAULT_TOLERANCE, SHORT_JOB_STEPS
from ..wansprint.quant.table import format_names
from .base import CATEGORY, RecipeNode, checked
from .host import recipe
from .host.compat.xformers import toggle_xformers
from .host.early_compile import start_compiling
from .host.model.text_encoder import quantize_text_encoder
from .host.optimizing import Unwired, fast_vae, optimize, optimize_clip, optimize_vae

DEFAULT_QUALITY = "balanced"
# They make up the widget's tooltip, from which the canvas takes them. Each starts with its quality.
QUALITY_LINES = {
    "exact": "Exact gains the least, and gives stock's video apart from rounding.",
    "balanced": "Balanced gains most of the speed, and changes details about as much as an FP8 file does.",
    "fastest": "Fastest gains more on a large video or with over 8 steps, and changes the video a little more.",
}


class OptimizeNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintOptimize",
            display_name="WanSprint Optimize",
            category=CATEGORY,
            description="Makes a Wan model, or both Wan 2.2 experts, faster. LoRA loaders go before it or after.",
            # A bypass takes each output from the input with its number, and newer frontends count widgets too. So the
            # wires come first, and since required inputs precede optional ones, no widget is required.
            inputs=[
                io.Model.Input("model", tooltip="A Wan model from any loader. Of two experts, the high-noise one."),
                io.Model.Input("model_low", optional=True, tooltip="Wan 2.2's low-noise expert."),
                io.Vae.Input("vae", optional=True, tooltip="Wan's VAE, to speed up encoding and decoding too."),
                io.Clip.Input("clip", optional=True, tooltip="Wan's text encoder, so that it takes less RAM."),
                io.Combo.Input(
                    "quality",
                    options=list(QUALITIES),
                    default=DEFAULT_QUALITY,
                    optional=True,
                    tooltip="\n".join(QUALITY_LINES[quality] for quality in QUALITIES),
                ),
                io.Boolean.Input(
                    "strict",
                    default=False,
                    optional=True,
                    tooltip="Stops the job where a speed-up cannot run, in place of going on without it.",
                ),
            ],
            outputs=[
                io.Model.Output("model", display_name="model", tooltip="For the first sampler, or the only one."),
                io.Model.Output("model_low", display_name="model_low", tooltip="For the second sampler."),
                io.Vae.Output("vae", display_name="vae", tooltip="For every node that encodes or decodes."),
                io.Clip.Output("clip", display_name="clip", tooltip="For the prompts. The embeddings are the same."),
            ],
        )

    @classmethod
    @checked
    def execute(
        cls,
        model: ModelPatcher,
        quality: str = DEFAULT_QUALITY,
        model_low: ModelPatcher | None = None,
        strict: bool = False,
        vae: VAE | None = None,
        clip: CLIP | None = None,
    ) -> io.NodeOutput:
        # The text encoder runs first, so its file is the first to be read ahead.
        encoder = Unwired("clip") if clip is None else optimize_clip(clip, quality, strict)
        return io.NodeOutput(
            optimize(model, "model", quality, strict, None if model_low is None else "high"),
            Unwired("model_low") if model_low is None else optimize(model_low, "model_low", quality, strict, "low"),
            Unwired("vae") if vae is None else optimize_vae(vae, quality, strict),
            encoder,
        )


class VaeNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintVAE",
            display_name="WanSprint VAE",
            category=CATEGORY,
            description="Makes Wan's VAE encode and decode faster, and with no seams where memory is short.",
            inputs=[io.Vae.Input("vae", tooltip="Wan 2.1's or Wan 2.2's. Any other is passed on as it is.")],
            outputs=[io.Vae.Output(tooltip="For every node that encodes or decodes.")],
        )

    @classmethod
    @checked
    def execute(cls, vae: VAE) -> io.NodeOutput:
        return io.NodeOutput(fast_vae(vae))


class QuantizeNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintQuantize",
            display_name="WanSprint Quantize",
            category=CATEGORY,
            description="Runs a Wan model's blocks with FP8 or INT8 weights and activations, scaled per row.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model, from any loader."),
                io.Combo.Input(
                    "format",
                    options=format_names(),
                    tooltip="auto times both on your card once, and prefers INT8. fp8 and int8 run or fail.",
                ),
                io.String.Input(
                    "keep_blocks",
                    default="",
                    optional=True,
                    tooltip="Blocks to leave unquantized, such as 0, 1, 38-39. The last block is also -1.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, quantized when a sampler loads it.")],
        )

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, format: str, keep_blocks: str = "") -> io.NodeOutput:
        return io.NodeOutput(recipe.quantize(model, format, keep_blocks))


class CompileNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintCompile",
            display_name="WanSprint Compile",
            category=CATEGORY,
            description="Compiles a Wan model's blocks once, for every size, LoRA and expert, and keeps them on disk.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model."),
                io.Combo.Input(
                    "backend",
                    options=["auto", *BACKENDS],
                    tooltip="auto takes AOTInductor, else torch.compile, else neither, and says why. The others fail.",
                ),
                io.Combo.Input(
                    "preset",
                    options=list(PRESETS),
                    default="fast",
                    optional=True,
                    tooltip="max tunes every kernel, and takes much longer to compile.",
                ),
                io.String.Input(
                    "options",
                    default="",
                    optional=True,
                    tooltip='Inductor tuning options on top of the preset, such as {"max_autotune": true}.',
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, compiled when a sampler first loads it.")],
        )

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, backend: str, preset: str = "fast", options: str = "") -> io.NodeOutput:
        model = recipe.compile_blocks(model, backend, preset, options)
        start_compiling(model)
        return io.NodeOutput(model)


class AttentionNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintAttention",
            display_name="WanSprint Attention",
            category=CATEGORY,
            description="Runs a Wan model's self-attention on the fastest kernel here, and checks every result.",
            inputs=[
                io.Model.Input("model", tooltip="A Wan model."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    tooltip="auto takes the fastest of exact and 8bit. sparse skips all that the tolerance allows.",
                ),
                io.Float.Input(
                    "tolerance",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.005,
                    optional=True,
                    tooltip="The relative error that a head may have. Beyond it, the head is computed again exactly. "
                    f"0 takes the default: {DENSE_TOLERANCE}, or {SPARSE_TOLERANCE} for sparse.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, whose kernel is chosen when a sampler runs it.")],
        )

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, mode: str, tolerance: float = 0.0) -> io.NodeOutput:
        return io.NodeOutput(recipe.set_attention(model, mode, tolerance))


class ForecastNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintForecast",
            display_name="WanSprint Forecast",
            category=CATEGORY,
            description="Calls a Wan model less often in a long job, by forecasting steps and checking the forecasts.",
            inputs=[
                io.Model.Input(
                    "model", tooltip=f"A Wan model. A sampler of {SHORT_JOB_STEPS} steps or fewer gains nothing."
                ),
                io.Float.Input(
                    "tolerance",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip=f"A larger one is faster, and changes the video more. 0 takes {DEFAULT_TOLERANCE}.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, for a sampler that calls it once a step and adds no noise.")],
        )

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, tolerance: float = 0.0) -> io.NodeOutput:
        return io.NodeOutput(recipe.set_forecast(model, tolerance))


class XformersNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintXformers",
            display_name="WanSprint Xformers",
            category=CATEGORY,
            description="Turns xformers attention on for the layers where it gives the right numbers, or turns it off.",
            inputs=[
                io.Model.Input("model", tooltip="Any model, Wan or not."),
                io.Boolean.Input(
                    "enabled",
                    default=True,
                    tooltip="Off, this model avoids xformers even if ComfyUI chose it at start.",
                ),
                io.Boolean.Input(
                    "check_backward",
                    default=True,
                    optional=True,
                    tooltip="Also requires right gradients. Sampling does not need them.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model. Layers that failed the probe keep the attention that they had."),
                io.String.Output("report", tooltip="What the probe found for each head size."),
            ],
        )

    @classmethod
    @checked
    def execute(cls, model: ModelPatcher, enabled: bool, check_backward: bool = True) -> io.NodeOutput:
        return io.NodeOutput(*toggle_xformers(model, enabled, check_backward))


class QuantizeTextEncoderNode(RecipeNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WanSprintQuantizeTextEncoder",
            display_name="WanSprint Quantize Text Encoder",
            category=CATEGORY,
            description="Holds the linear layers of Wan's text encoder in INT8, in half the memory of fp16.",
            inputs=[io.Clip.Input("clip", tooltip="UMT5, from an fp16 or fp8_scaled file.")],
            outputs=[io.Clip.Output(tooltip="The text encoder, quantized when a prompt is encoded.")],
        )

    @classmethod
    @checked
    def execute(cls, clip: CLIP) -> io.NodeOutput:
        return io.NodeOutput(quantize_text_encoder(clip))
