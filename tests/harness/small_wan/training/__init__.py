"""Trains the small Wan with PyTorch alone."""
