"""Wan's stem and blocks as functions of their weights."""
