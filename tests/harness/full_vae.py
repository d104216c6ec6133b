"""Writes a random VAE of Wan 2.1's real size into the given models folder."""

import sys
from pathlib import Path

from comfy.cli_args import args
from safetensors.torch import save_file

from harness.tiny_encoders import filled

if __name__ == "__main__":
    args.cpu = True  # before ComfyUI looks for a GPU
    from comfy.ldm.wan.vae import WanVAE

    tensors = filled(WanVAE(dim=int(sys.argv[2]), z_dim=16, temperal_downsample=[False, True, True]))
    (folder := Path(sys.argv[1], "vae")).mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, folder / "wan.safetensors")
