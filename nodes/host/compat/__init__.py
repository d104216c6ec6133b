"""Other nodes' patches: recognised, bound again or refused."""
