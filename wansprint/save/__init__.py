"""Writing a fused, quantized model to one file."""
