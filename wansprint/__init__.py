"""WanSprint's engine: plain PyTorch, with no import of ComfyUI."""
