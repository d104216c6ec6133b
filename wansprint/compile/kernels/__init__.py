"""Triton kernels. Importing them imports Triton."""
