"""A Wan model as a file or a diffusers folder, on disk or on the Hub: its sizes alone, or its weights."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from ..quant.sources import SCALES, check_not_codes, scale_of, scaled_spec
from ..quant.spec import WeightSpec
from ..util.errors import WanSprintError, first_line
from ..util.hub import local_model
from ..util.tensor_file import open_tensors, read_header, read_tensors
from ..wan.config import WanConfig
from ..wan.names import from_diffusers
from .packed_files import KITCHEN_FORMATS, KITCHEN_PARTS, LISTED_MARKERS, marked_spec, markers_of, read_gguf

EXPERTS = ("transformer", "transformer_2")
CLASSES = ("WanTransformer3DModel", "WanVACETransformer3DModel")
WEIGHTS_NAME = "diffusion_pytorch_model"
# A Hugging Face cache keeps a model at models--owner--name/snapshots/<commit>.
MAX_DEPTH = 3
MAX_JSON_BYTES = 16 << 20
# What ComfyUI takes for granted, and cannot tell from the shapes.
ASSUMED = {"patch_size": [1, 2, 2], "qk_norm": "rms_norm_across_heads", "cross_attn_norm": True, "text_dim": 4096}
# Early files hold this norm, which has no effect and which diffusers leaves out too.
UNUSED = ".norm_added_q."

Value = TypeVar("Value")

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.")
CONFIGS = ("model_index.json", "config.json", "transformer/config.json", "transformer_2/config.json")
WEIGHTS = (*CONFIGS, "diffusion_pytorch_model*.safetensors*", "transformer*/*.safetensors*")
# What FP8 files hold for ComfyUI's own matmuls.
MARKS = ("scaled_fp8", "comfy_quant", "input_scale", "scale_input")
# With one of these, ComfyUI's loader decodes the file.
MARKERS = ("scaled_fp8", "comfy_quant")


@dataclass(frozen=True)
class Transformer:
    name: str
    shards: tuple[Path, ...]
    settings: Mapping[str, Any]
    """The settings that the shapes do not tell, under ComfyUI's names."""

    def native_tensors(self, read: Callable[[Path], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        found = (item for shard in self.shards for item in read(shard).items())
        return {from_diffusers(name): tensor for name, tensor in found if UNUSED not in name}


def find_folders(root: Path, depth: int = MAX_DEPTH) -> Iterator[tuple[str, Path]]:
    """Finds pipelines and lone transformers under `root`. Whether they are Wan shows when they are read."""
    with suppress(OSError):
        for folder in (path for path in root.iterdir() if path.is_dir()):
            if any((folder / part / "config.json").is_file() for part in (*EXPERTS, ".")):
                yield folder.name, folder
            elif depth > 1 and not (folder / "model_index.json").exists():
                yield from ((f"{folder.name}/{name}", path) for name, path in find_folders(folder, depth - 1))


def read_folder(folder: Path, name: str) -> list[Transformer]:
    """Returns the one transformer, or the high-noise expert and the low-noise one."""
    return [_transformer(*part) for part in _parts(folder, name)]


def read_configs(folder: Path, name: str) -> list[dict[str, Any]]:
    """Returns the config of each transformer. The weights need not be there."""
    return [_config(*part) for part in _parts(folder, name)]


def read_index(folder: Path, name: str) -> dict[str, Any]:
    """Returns a pipeline's index, which is empty for a lone transformer."""
    return _json(folder / "model_index.json", name) if (folder / "model_index.json").is_file() else {}


def describe(folder: Path, transformers: Sequence[Transformer]) -> str:
    if len(transformers) == 1:
        text = f"{transformers[0].name} is on both outputs."
    else:
        text = f"High noise: {transformers[0].name}. Low noise: {transformers[1].name}."
    with suppress(WanSprintError):
        shift = _json(folder / "scheduler" / "scheduler_config.json", "").get("flow_shift")
        if shift:
            text += f" The folder's scheduler is not loaded: for its shift, set ModelSamplingSD3 to {shift}."
    return text


def _parts(folder: Path, name: str) -> list[tuple[Path, str]]:
    index = read_index(folder, name)
    # A pipeline lists a component that it lacks as [null, null].
    parts = [part for part in EXPERTS if (folder / part).is_dir() or index.get(part) not in (None, [None, None])]
    return [(folder / part, f"{name}/{part}") for part in parts] or [(folder, name)]


def _config(folder: Path, name: str) -> dict[str, Any]:
    config = _json(folder / "config.json", name)
    if config.get("_class_name") not in CLASSES:
        kind = config.get("_class_name", "no diffusers model")
        raise WanSprintError(f"{name} is {kind}. WanSprint loads {' and '.join(CLASSES)}.")
    return config


def _transformer(folder: Path, name: str) -> Transformer:
    config = _config(folder, name)
    if config.get("quantization_config"):
        raise WanSprintError(f"{name} is quantized for diffusers, which ComfyUI cannot read. Use the original folder.")
    for setting, assumed in {**ASSUMED, **_vace_layers(config)}.items():
        if config.get(setting, assumed) != assumed:
            raise WanSprintError(f"{name} has {setting} {config[setting]}, and ComfyUI's Wan needs {assumed}.")
    settings = {"eps": config.get("eps", 1e-6), "num_heads": config.get("num_attention_heads", 40)}
    shards = _shards(folder, name)
    for shard in shards:
        with open_tensors(shard, f"{name}/{shard.name}"):
            pass
    return Transformer(name, shards, settings)


def _vace_layers(config: Mapping[str, Any]) -> dict[str, list[int]]:
    """ComfyUI spreads VACE's blocks evenly."""
    layers, blocks = config.get("vace_layers"), config.get("num_layers", 40)
    return {"vace_layers": list(range(0, blocks, blocks // len(layers) or 1))} if layers else {}


def _shards(folder: Path, name: str) -> tuple[Path, ...]:
    """Finds the files of the plain weights, or else those of a variant such as fp16."""
    patterns = (".safetensors.index.json", ".safetensors", ".safetensors.index.*.json", ".*.safetensors")
    found = next((path for pattern in patterns for path in sorted(folder.glob(WEIGHTS_NAME + pattern))), None)
    if found is None:
        raise WanSprintError(f"{name} has no {WEIGHTS_NAME}.safetensors, and no index of shards. Download it again.")
    if found.suffix != ".json":
        return (found,)
    listed = _json(found, name).get("weight_map")
    files = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not files:
        raise WanSprintError(f"{name}/{found.name} lists no shards. Download it again.")
    present = {path.name for path in folder.glob("*.safetensors")}  # so that an index cannot lead elsewhere
    for file in files:
        if file not in present:
            raise WanSprintError(f"{name} lacks the shard {file}. Download it again.")
    return tuple(folder / file for file in files)


def _json(path: Path, name: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MB")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        raise WanSprintError(f"{name}/{path.name} cannot be read ({cause}). Download it again.") from None
    return content


@dataclass(frozen=True)
class StoredModel:
    name: str
    config: WanConfig
    settings: Mapping[str, Any]
    """What ComfyUI's loader cannot tell from the shapes."""
    specs: Mapping[str, WeightSpec]
    """Every tensor under Wan's own name, with no LoRA."""
    metadata: Mapping[str, str] = field(default_factory=dict)


def read_wan_configs(model: str) -> list[WanConfig]:
    """Returns each expert's sizes. It reads no weight, so a file may end after its header."""
    path = local_model(model, CONFIGS)
    if path.is_dir():
        return [WanConfig.of_config(config) for config in read_configs(path, model)]
    if _is_gguf(path):
        return [each.config for each in read_models(model)]
    shapes, metadata = read_header(path, path.name)
    return [WanConfig.of_shapes(native_names(shapes), _settings(metadata, path.name), path.name)]


def read_models(model: str) -> list[StoredModel]:
    """Returns the one model, or the high-noise expert and the low-noise one. The tensors stay memory-mapped."""
    path = local_model(model, WEIGHTS)
    if _is_gguf(path):
        specs = {key: replace(spec, name=key) for key, spec in native_names(read_gguf(path)).items()}
        return [_whole(path.name, specs, specs, {}, {})]
    if not path.is_dir():
        tensors, metadata = read_tensors(path, path.name)
        return [_stored(path.name, native_names(tensors), _settings(metadata, path.name), metadata)]
    return [
        _stored(each.name, each.native_tensors(_mapped), each.settings, {}, WanConfig.of_config(config))
        for each, config in zip(read_folder(path, model), read_configs(path, model), strict=True)
    ]


def read_weights(path: Path) -> Iterator[tuple[dict[str, Tensor], str]]:
    """Yields the raw tensors and the name of each model there, and of each variant in a folder."""
    if not path.is_dir():
        yield native_names(_mapped(path)), str(path)
        return
    for folder in (path, *(path / expert for expert in EXPERTS)):
        variants = defaultdict(list)
        for shard in sorted(folder.glob(f"{WEIGHTS_NAME}*.safetensors")):
            variants[re.sub(r"-\d+-of-", "", shard.name)].append(shard)
        for shards in variants.values():
            yield Transformer(str(folder), tuple(shards), {}).native_tensors(_mapped), str(folder)


def _is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def _mapped(shard: Path) -> dict[str, Tensor]:
    return read_tensors(shard, shard.name)[0]


def native_names(table: Mapping[str, Value]) -> dict[str, Value]:
    """Renames the transformer's tensors to Wan's own names, and leaves out a VAE's or a text encoder's."""
    prefix = next((prefix for prefix in PREFIXES if any(name.startswith(prefix) for name in table)), "")
    own = (name for name in table if name.startswith(prefix) and UNUSED not in name)
    named = {name.removeprefix(prefix): table[name] for name in own}
    return named if "head.modulation" in named else {from_diffusers(name): value for name, value in named.items()}


def _settings(metadata: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get("config", "{}")).get("transformer", {}))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise WanSprintError(f"{name} has a damaged config in its metadata. Get a good copy of the file.") from None


def _stored(
    name: str,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    metadata: Mapping[str, str],
    declared: WanConfig | None = None,
) -> StoredModel:
    return _whole(name, specs_of(name, tensors, metadata), tensors, settings, metadata, declared)


def _whole(
    name: str,
    specs: Mapping[str, WeightSpec],
    keys: Iterable[str],
    settings: Mapping[str, Any],
    metadata: Mapping[str, str],
    declared: WanConfig | None = None,
) -> StoredModel:
    shapes = {key: spec.shape for key, spec in specs.items()}
    config = WanConfig.of_shapes(shapes, settings, name)
    _check_whole(name, declared or config, shapes, keys)
    return StoredModel(name, config, settings, specs, metadata)


def specs_of(name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, WeightSpec]:
    """Describes the weights of the file `name`, each with its scales."""
    if any(key.endswith(".pre_quant_scale") for key in tensors):
        raise WanSprintError(f"{name} has a pre_quant_scale, which WanSprint cannot apply. Use another model file.")
    is_marked = LISTED_MARKERS in metadata or any(key.endswith(MARKERS) for key in tensors)
    markers = {f"{_without_prefix(layer)}.weight": each for layer, each in markers_of(name, tensors, metadata).items()}
    specs = {}
    for key in (key for key in tensors if key.rpartition(".")[2] not in (*SCALES, *MARKS, *KITCHEN_PARTS)):
        marker = markers.get(key, {})
        tensor = tensors[key]
        if marker.get("format") in KITCHEN_FORMATS:
            spec = marked_spec(key, tensors, marker)
        elif tensor.is_floating_point() or not is_marked:  # Marked codes of an unknown format may be rotated.
            spec = scaled_spec(key, tensor, scale_of(key, tensors))
        else:
            spec = None
        if spec is None:
            raise WanSprintError(
                f"{name} holds {key} in a format that WanSprint cannot decode. Use another model file."
            )
        check_not_codes(spec, name)
        specs[key] = spec
    return specs


def _without_prefix(name: str) -> str:
    return name.removeprefix(next((prefix for prefix in PREFIXES if name.startswith(prefix)), ""))


def _check_whole(name: str, config: WanConfig, shapes: Mapping[str, Sequence[int]], keys: Iterable[str]) -> None:
    """Refuses a model that lacks a layer that all Wans have, or the weight that a bias or a scale belongs to.

    In Animate's motion encoder, activations have a bias alone.
    """
    has_images = any(key.startswith("img_emb.proj.") or ".k_img." in key for key in shapes)
    wanted = replace(config, image_layers=has_images).shapes
    for key in keys:
        layer, _, part = key.rpartition(".")
        if part in ("bias", *SCALES) and not key.startswith("motion_encoder."):
            wanted.setdefault(f"{layer}.weight", None)
    for key, shape in wanted.items():
        if key not in shapes or shape not in (None, shapes[key]):
            what = f"{key} of the right size" if key in shapes else key
            raise WanSprintError(f"{name} has no {what}. It is not a whole model.")
