"""Weight-free compiled packages: their options, building, cache and calls."""
