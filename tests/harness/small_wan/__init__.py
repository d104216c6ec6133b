"""A small trained Wan: the demo's model, and the yardstick for all that changes the arithmetic."""
