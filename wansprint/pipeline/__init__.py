"""The diffusers host: all that knows diffusers' internals. `wansprint.optimize` is its entry."""
