"""Wan itself: its sizes, its layers' names, and its block in plain PyTorch."""
