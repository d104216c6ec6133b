"""Kernels, each with its reference in plain PyTorch, and `select`, which chooses among them."""
