"""Wan's VAEs, one frame at a time and in strips, for any host."""
