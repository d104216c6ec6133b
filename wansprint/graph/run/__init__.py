"""The executors: a plan becomes a schedule, and a runner carries that out."""
