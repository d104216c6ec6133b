"""Nodes for the demo, the tests and the benchmarks. Users never get them."""

from typing import Any

import comfy.clip_vision
import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import ComfyExtension, io
from torch import Tensor

from .attention import CountXformers, LogContexts, OnlyKernel, Sabotage, TinyFlux
from .calls import CountCalls, ForcedCalls
from .cards import EightBitAttentionIsFastest, MultiplyAsInFile, QuantizeWithFastest
from .files import Encode, LoadFrames, LoadGguf, LoraText, TinyTextEncoder, TinyVae, WeightDigests
from .in_place import ChangeInPlace, LoadDisTorch, LoadWithOwnLayers, ScaleInPlace
from .onednn import VaeOnOneDnn
from .patches import STEPS, Patch
from .replacements import Replace
from .routes import add_routes
from .small_pc import add_pc_routes
from .sparse import Audit, ForcedLists, LogLayouts, SolAttn
from .switches import GarbageThreshold, SetSwitch
from .vae import Noise, PatchSharedVae, PatchVae, ReplaceInVae, SaveFrames


class RandomInputs(io.ComfyNode):
    """What WanImageToVideo gives, without a text encoder or a VAE."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        sizes = [io.Int.Input(name, max=1 << 20) for name in ("width", "height", "length", "batch", "prompt_tokens")]
        outputs = [io.Conditioning.Output("positive"), io.Conditioning.Output("negative"), io.Latent.Output()]
        return io.Schema(node_id="HarnessRandomInputs", inputs=sizes, outputs=outputs)

    @classmethod
    def execute(cls, width: int, height: int, length: int, batch: int, prompt_tokens: int) -> io.NodeOutput:
        generator = torch.Generator().manual_seed(0)
        shape = (16, (length + 3) // 4, height // 8, width // 8)
        kind: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever torch's defaults are
        image = {"concat_latent_image": torch.randn(1, *shape, generator=generator, **kind)}
        prompts = torch.randn(2, 1, prompt_tokens, 4096, generator=generator, **kind)
        prompts[:, :, 64:] = 0  # padding, as Wan's text encoder leaves it
        return io.NodeOutput(
            [[prompts[0], image]], [[prompts[1], image]], {"samples": torch.zeros(batch, *shape, **kind)}
        )


class RandomPose(io.ComfyNode):
    """Adds what Animate 2 takes beside that: CLIP vision's tokens, and a pose for all frames but the first."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Conditioning.Input("conditioning"), io.Latent.Input("latent")]
        return io.Schema(node_id="HarnessRandomPose", inputs=inputs, outputs=[io.Conditioning.Output()])

    @classmethod
    def execute(cls, conditioning: list[Any], latent: dict[str, Tensor]) -> io.NodeOutput:
        generator, vision = torch.Generator().manual_seed(0), comfy.clip_vision.Output()
        vision["penultimate_hidden_states"] = torch.randn(1, 257, 1280, generator=generator)
        pose = torch.randn(latent["samples"][:, :, 1:].shape, generator=generator)
        more = {"pose_video_latent": pose, "clip_vision_output": vision}
        return io.NodeOutput([[prompt, settings | more] for prompt, settings in conditioning])


class RandomMedia(io.ComfyNode):
    """What the stock conditioning nodes take: two prompts, frames, CLIP vision's tokens and an audio encoder's."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Conditioning.Output("positive"), io.Conditioning.Output("negative"), io.Image.Output()]
        outputs += [io.ClipVisionOutput.Output(), io.AudioEncoderOutput.Output()]
        inputs = [io.Int.Input(name) for name in ("frames", "audio_layers", "audio_width")]
        return io.Schema(node_id="HarnessRandomMedia", inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, frames: int, audio_layers: int, audio_width: int) -> io.NodeOutput:
        generator = torch.Generator().manual_seed(0)
        positive, negative = torch.randn(2, 1, 512, 4096, generator=generator)
        vision = comfy.clip_vision.Output()
        vision["penultimate_hidden_states"] = torch.randn(1, 257, 1280, generator=generator)
        layers = list(torch.randn(audio_layers, 1, 100, audio_width, generator=generator))
        audio = {"encoded_audio_all_layers": layers, "audio_samples": 32_000}
        audio |= {"audio_feature": layers[0][..., :35], "fps": 30.0}
        video = torch.rand(frames, 64, 64, 3, generator=generator)
        return io.NodeOutput([[positive, {}]], [[negative, {}]], video, vision, audio)


class Report(io.ComfyNode):
    """Hands over the times of the steps since the last report."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessReport", inputs=[io.Latent.Input("samples")], is_output_node=True)

    @classmethod
    def execute(cls, samples: dict[str, Tensor]) -> io.NodeOutput:
        steps = STEPS.copy()
        STEPS.clear()
        if not samples["samples"].isfinite().all():
            raise ValueError("The latents hold NaN or infinity.")
        return io.NodeOutput(ui={"steps": steps})


class LoadedBytes(io.ComfyNode):
    """Loads a MODEL, and gives the size that ComfyUI's memory manager is told before and after."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="HarnessLoadedBytes", inputs=[io.Model.Input("model")], is_output_node=True)

    @classmethod
    def execute(cls, model: ModelPatcher) -> io.NodeOutput:
        announced = model.model_size()
        comfy.model_management.load_models_gpu([model])
        return io.NodeOutput(ui={"bytes": [announced, model.loaded_size()]})


class Helpers(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        sources = [
            RandomInputs,
            RandomPose,
            RandomMedia,
            LoadFrames,
            Noise,
            TinyTextEncoder,
            TinyVae,
            LoadGguf,
            LoadWithOwnLayers,
            LoadDisTorch,
            LoraText,
            TinyFlux,
        ]
        patches = [
            Patch,
            Replace,
            ScaleInPlace,
            ChangeInPlace,
            PatchVae,
            PatchSharedVae,
            ReplaceInVae,
            VaeOnOneDnn,
            Sabotage,
            OnlyKernel,
            LogContexts,
            CountXformers,
            MultiplyAsInFile,
            QuantizeWithFastest,
            EightBitAttentionIsFastest,
        ]
        return [
            *sources,
            *patches,
            LogLayouts,
            Audit,
            ForcedLists,
            CountCalls,
            ForcedCalls,
            SolAttn,
            Report,
            LoadedBytes,
            WeightDigests,
            Encode,
            SaveFrames,
            SetSwitch,
            GarbageThreshold,
        ]


async def comfy_entrypoint() -> Helpers:
    add_routes()
    add_pc_routes()
    return Helpers()
