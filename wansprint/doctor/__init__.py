"""One report on this machine, to paste into a bug report."""
