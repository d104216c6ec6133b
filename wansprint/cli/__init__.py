"""The `wansprint` command: one module for each subcommand, imported only when it is run."""
