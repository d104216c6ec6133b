"""Profiles and runs any FX graph, node by node."""
