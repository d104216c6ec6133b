"""A real ComfyUI with the pack in it, and small Wan models: shared by the demo, the tests and the benchmarks."""
