"""Attention: a table of backends, the probe that admits them, and the guard that watches them."""
