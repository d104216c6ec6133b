"""Reading LoRA files and adding them to weights."""
