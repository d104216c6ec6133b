"""Runs Wan from ComfyUI's single files in plain PyTorch, with the arithmetic of ComfyUI's official workflows."""
