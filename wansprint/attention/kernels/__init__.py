"""The 8-bit attention of `eight_bit.py` as GPU kernels. These modules import Triton, so import them on first use."""
