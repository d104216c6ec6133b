"""Weights: reading, converting, streaming and saving them."""
