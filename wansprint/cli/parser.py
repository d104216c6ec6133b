"""Defines the subcommands and their flags. It imports no torch, so help and usage errors appear at once.

Scripts depend on these names, so none is ever renamed or removed. A subcommand's docstring is its help text.
"""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

from ..compile.options import BACKENDS, PRESETS
from ..graph.profile.grid import DEFAULT_SMS, DEFAULT_TOKENS, Grid
from ..util.versions import __version__
from .values import CLIP_FLAGS, lora, tolerance_or_none, within

ANY_MODEL = "a .safetensors or .gguf file, a diffusers folder or a Hub id"
OF_QUALITY = ("quantize", "compile", "attention", "keep_blocks", "preset", "options", "tolerance", "forecast")


class UsageError(Exception):
    """Reports a wrong command line, where argparse would exit the process."""


class StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second one that differs. argparse would drop the first without a word."""

    given: tuple[argparse.Namespace, object] | None = None

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        if self.given and self.given[0] is namespace and self.given[1] != value:
            raise argparse.ArgumentError(self, "it is given twice, with different values. Give it once")
        self.given = namespace, value
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register("action", None, StoreOnce)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1,0 for a flag.

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def make_parser() -> Parser:
    parser = Parser("wansprint", description="Faster Wan video, without ComfyUI.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"WanSprint {__version__}")
    _add_output_flags(parser, default=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_flags in COMMANDS.items():
        command = commands.add_parser(name, help=add_flags.__doc__, description=add_flags.__doc__, allow_abbrev=False)
        add_flags(command)
        _add_output_flags(command, default=argparse.SUPPRESS)
    return parser


def _doctor(command: Parser) -> None:
    """Checks this machine, and says what would make it faster."""
    _add_device(command, "the dtype to probe in")
    command.add_argument("--retime", action="store_true", help="time the kernels again, in place of the kept timings")
    command.add_argument("--speed", action="store_true", help="also time one 14B block, diffusers' way and ours")


def _bake(command: Parser) -> None:
    """Fuses LoRAs into a model, and saves it as one FP8 file that stock ComfyUI loads."""
    command.add_argument("model", help=ANY_MODEL)
    text = "the new file. Two experts get _high_noise and _low_noise added"
    command.add_argument("-o", "--output", type=Path, metavar="FILE", help=text)
    _add_loras(command)
    command.add_argument("--quantize", choices=["fp8", "none"], default="fp8", help="default: fp8")
    _add_keep_blocks(command)
    _add_device(command, "of what is not FP8; by default as in the source")
    command.add_argument("--pruned", action="store_true", help="the model has fewer blocks than Wan on purpose")


def _compile(command: Parser) -> None:
    """Fills the cache for a model ahead of time, from its header or config alone."""
    command.add_argument("model", help=ANY_MODEL)
    _add_graph_flags(command, ["auto", *BACKENDS])
    _add_device(command, "by default float16 for a file, as in ComfyUI, else bfloat16; float32 on a CPU")


def _profile(command: Parser) -> None:
    """Shows where the time of a step goes on this card, on random weights of a model's size."""
    command.add_argument("model", help=ANY_MODEL)
    command.add_argument("-o", "--output", type=Path, default=Path("wansprint_profiles"), metavar="FOLDER")
    command.add_argument("--tokens", default=DEFAULT_TOKENS, help=f"video sizes or counts; default: {DEFAULT_TOKENS}")
    command.add_argument("--sms", default=DEFAULT_SMS, help="shares of the card or counts of SMs; default: %(default)s")
    command.add_argument("--warmup", type=int, default=Grid.warmup, help="runs that do not count")
    command.add_argument("--runs", type=int, default=Grid.runs, help="runs for each median")
    command.add_argument("--seconds", type=float, default=Grid.seconds, help="for one node at one size and SM count")
    _add_graph_flags(command, ["auto", *BACKENDS, "none"])
    _add_attention(command)
    _add_device(command, "the default is that of compile")


def _generate(command: Parser) -> None:
    """Makes an mp4, or one for each row of a sheet, from ComfyUI's single files or a diffusers pipeline."""
    command.add_argument(
        "model", nargs="?", help="a model's file or its high-noise one, a diffusers folder or a Hub id"
    )
    command.add_argument("--model-low", metavar="FILE", help="the low-noise expert")
    command.add_argument("--umt5", metavar="FILE", help="the text encoder, for a single file")
    command.add_argument("--vae", metavar="FILE", help="for a single file")
    command.add_argument("--comfyui", type=Path, metavar="FOLDER", help="find files by their names in this ComfyUI")
    text = "the new file, by default wansprint_00001_.mp4 or the next. With --jobs, the folder"
    command.add_argument("-o", "--output", type=Path, metavar="PATH", help=text)
    text = "a CSV or JSON Lines file. Its columns are name, lora and the flags from --prompt to --fps"
    command.add_argument("--jobs", type=Path, metavar="SHEET", help=text)
    command.add_argument("--like", type=Path, metavar="MP4", help="take all settings that are not given from this clip")
    for name, flag in CLIP_FLAGS.items():
        command.add_argument(f"--{name}", type=flag.parse, metavar=flag.metavar, help=flag.help)
    _add_loras(command)
    text = "default: balanced. The flags from --quantize to --forecast override its parts"
    command.add_argument("--quality", choices=["exact", "balanced", "fastest"], help=text)
    _add_graph_flags(command, ["auto", *BACKENDS, "none"])
    _add_attention(command)
    text = "forecast the steps of a long job within this error budget, or none. 0 is the default one"
    command.add_argument("--forecast", type=tolerance_or_none, metavar="TOLERANCE", help=text)
    command.add_argument("--text-encoder", choices=["int8", "none"], help="int8 halves its memory")
    text = "for a folder, what waits in RAM: nothing, all but the running model, or all but the running block"
    command.add_argument("--offload", choices=["auto", "none", "model", "sequential"], default="auto", help=text)
    command.add_argument("--tile-vae", action="store_true", help="not needed for Wan's own VAEs, which fit the VRAM")
    text = "render a sheet on so many workers, one for each card. More share the cards"
    command.add_argument("--workers", type=within(int, 1, 1024), metavar="N", help=text)
    command.add_argument(
        "--ray", metavar="ADDRESS", help="render a sheet on this Ray cluster, by default on every card"
    )
    text = "seconds to wait for the other ranks, or for a card in a cluster; default: 600"
    command.add_argument("--timeout", type=within(float, 1, 86_400), default=600, help=text)
    _add_device(command, "by default float16 for a file, as in ComfyUI, else bfloat16; float32 on a CPU")
    # These come from --like or from the quality, unless they are given.
    command.set_defaults(**dict.fromkeys(OF_QUALITY))


def _cache(command: Parser) -> None:
    """Lists or removes the compiled packages."""
    command.add_argument("action", choices=["list", "clear"], nargs="?", default="list")
    command.add_argument("--timings", action="store_true", help="clear also the timings that choose between kernels")


COMMANDS = {
    "doctor": _doctor,
    "bake": _bake,
    "compile": _compile,
    "profile": _profile,
    "generate": _generate,
    "cache": _cache,
}


def _add_output_flags(parser: Parser, default: object) -> None:
    parser.add_argument("--json", action="store_true", default=default, help="print the result or the error as JSON")
    parser.add_argument("--quiet", action="store_true", default=default, help="draw no progress bars")
    parser.add_argument("--debug", action="store_true", default=default, help="show an error's stack trace")


def _add_device(command: Parser, dtype: str) -> None:
    command.add_argument("--device", help="such as cuda:1 or cpu; by default the card")
    command.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help=dtype)


def _add_loras(command: Parser) -> None:
    text = (
        "a file or hf://owner/repository/file, with a strength, or one for each expert as in :3,1. Repeat it for more"
    )
    command.add_argument("--lora", type=lora, action="append", default=[], metavar="FILE[:STRENGTH]", help=text)


def _add_keep_blocks(command: Parser) -> None:
    command.add_argument("--keep-blocks", default="", metavar="BLOCKS", help="to leave unquantized, such as 0,38-39")


def _add_graph_flags(command: Parser, backends: list[str]) -> None:
    command.add_argument("--quantize", choices=["auto", "fp8", "int8", "none"], default="auto", help="default: auto")
    _add_keep_blocks(command)
    command.add_argument("--compile", choices=backends, default="auto", help="default: auto")
    command.add_argument("--preset", choices=PRESETS, default="fast", help="max tunes every kernel, and takes longer")
    text = "Inductor's tuning options, on top of the preset"
    command.add_argument("--options", default="", metavar="JSON", help=text)


def _add_attention(command: Parser) -> None:
    modes = ["auto", "exact", "8bit", "sparse", "none"]
    command.add_argument("--attention", choices=modes, default="auto", help="default: auto")
    command.add_argument("--tolerance", type=float, default=0.0, help="the relative error that a head may have")
