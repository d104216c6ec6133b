"""Bringing weights from the source to the device."""
