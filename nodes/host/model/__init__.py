"""The MODEL that our nodes return: its patcher, meta model, blocks, layers and memory."""
