"""Makes fewer calls of the model, by extrapolating its output within an error budget."""
