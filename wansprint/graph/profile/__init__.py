"""The profiler: each node alone, over a grid of token counts and SM counts."""
