"""The Triton and Gluon kernels. These modules import Triton, so import them on first use."""
