"""Writes tiny random VAEs and a text encoder, built from ComfyUI's own classes, into the given models folder."""

import json
import sys
from pathlib import Path

import torch
from comfy.cli_args import args
from safetensors.torch import save_file

from harness.tokenizer import train_tokenizer

TEXT_CONFIG = {"d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1, "vocab_size": 320}


def filled(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """ComfyUI's layers skip initialisation."""
    tensors = {}
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith("gamma") or (name.endswith(".weight") and tensor.ndim == 1):
            tensors[name] = 1 + 0.1 * noise
        else:
            tensors[name] = 0.1 * noise if tensor.ndim == 1 else noise / tensor[0].numel() ** 0.5
    return tensors


def main(models: Path) -> None:
    args.cpu = True  # before ComfyUI looks for a GPU
    import comfy.ops
    from comfy.ldm.wan import vae2_2
    from comfy.ldm.wan.vae import WanVAE
    from comfy.text_encoders import t5

    torch.manual_seed(0)
    vae = WanVAE(dim=4, z_dim=16, temperal_downsample=[False, True, True])
    save_file(filled(vae), models / "vae" / "tiny_vae.safetensors")
    sizes = {"dim": 4, "dec_dim": 4}
    vae = vae2_2.WanVAE(**sizes, z_dim=48, temperal_downsample=[False, True, True])
    save_file(filled(vae), models / "vae" / "tiny_vae_22.safetensors", {"sizes": json.dumps(sizes)})

    config = json.loads(Path(t5.__file__).with_name("umt5_config_xxl.json").read_text()) | TEXT_CONFIG
    tokenizer = train_tokenizer(["a slow camera moves through soft morning light"], "char", TEXT_CONFIG["vocab_size"])
    encoder = filled(t5.T5(config, torch.float32, "cpu", comfy.ops.manual_cast)) | {"spiece_model": tokenizer}
    # The loader knows the family by this key's first size.
    encoder["encoder.block.23.layer.1.DenseReluDense.wi_1.weight"] = torch.zeros(10240, 1)
    save_file(encoder, models / "text_encoders" / "tiny_umt5.safetensors", {"config": json.dumps(TEXT_CONFIG)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
