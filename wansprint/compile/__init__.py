"""Weight-free AOTInductor packages: their options, building, cache and calls."""
