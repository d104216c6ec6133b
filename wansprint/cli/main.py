"""Runs a subcommand, and prints its result or its error."""

import importlib
import json
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout

from ..util.errors import WanSprintError, cause_of
from ..util.versions import check_torch
from .console import CommandResult, Console
from .parser import UsageError, make_parser

FAILED = 1
MISUSED = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        args = make_parser().parse_args(arguments or ["--help"])
    except UsageError as error:
        return _fail(str(error), "--json" in arguments, MISUSED)
    logging.basicConfig(format="%(message)s")
    # A container's stop or a closed terminal acts as Ctrl+C, which removes a half-written file and ends the compilers.
    earlier = {number: signal.signal(number, signal.default_int_handler) for number in _stop_signals()}
    try:
        if args.command not in ("doctor", "cache"):
            check_torch()
        # Libraries print, and stdout is for the result alone.
        with closing(Console(args.quiet)) as console, redirect_stdout(sys.stderr):
            result: CommandResult | None = importlib.import_module(f".{args.command}", __package__).run(args, console)
    except (Exception, KeyboardInterrupt) as error:
        if args.debug:
            raise
        if isinstance(error, KeyboardInterrupt):
            return _fail("Interrupted.", args.json, INTERRUPTED)
        if isinstance(error, UsageError):
            return _fail(str(error), args.json, MISUSED)
        hint = "" if isinstance(error, WanSprintError) else " (--debug shows where.)"
        return _fail(cause_of(error) + hint, args.json, FAILED)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if result is None:
        return 0
    _print(json.dumps(result.data) if args.json else result.text)
    return FAILED if result.has_failed else 0


def _stop_signals() -> list[signal.Signals]:
    """Returns this system's termination signals, except those that the caller has us ignore, as nohup does."""
    numbers = (number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK"))
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def _fail(cause: str, as_json: bool, status: int) -> int:
    print(f"wansprint: {cause}", file=sys.stderr)
    if as_json:
        _print(json.dumps({"error": cause}))
    return status


def _print(text: str) -> None:
    """Prints with escapes for what stdout cannot encode. A pipe on Windows may lack a character of a file name."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
