"""The Inductor options that a workflow may set.

Workflows come from strangers, and other options name programs, libraries and files. So this is a list of the allowed.
"""

import ast
import difflib
import re
from dataclasses import dataclass

from ..util.errors import WanSprintError
from ..util.literal import name_of, parse, value_of

Value = bool | int | str
Options = tuple[tuple[str, Value], ...]

SWITCHES = (
    "aggressive_fusion",
    "benchmark_epilogue_fusion",
    "benchmark_fusion",
    "combo_kernels",
    "comprehensive_padding",
    "conv_1x1_as_mm",
    "coordinate_descent_check_all_directions",
    "coordinate_descent_tuning",
    "emulate_precision_casts",
    "epilogue_fusion",
    "epilogue_fusion_first",
    "force_fuse_int_mm_with_mul",
    "inplace_buffers",
    "layout_optimization",
    "loop_ordering_after_fusion",
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "pattern_matcher",
    "permute_fusion",
    "prologue_fusion",
    "reorder_for_locality",
    "reorder_for_peak_memory",
    "shape_padding",
    "split_reductions",
    "triton.autotune_pointwise",
    "triton.cudagraph_trees",
    "triton.cudagraphs",
    "triton.persistent_reductions",
    "triton.prefer_nd_tiling",
    "triton.use_block_ptr",
    "use_fast_math",
    "use_mixed_mm",
)
NUMBERS = {
    "coordinate_descent_search_radius": range(1, 5),
    "max_fusion_size": range(1, 1025),
    "realize_acc_reads_threshold": range(1, 1025),
    "realize_opcount_threshold": range(1, 1025),
    "realize_reads_threshold": range(1, 1025),
    "triton.max_tiles": range(1, 4),
    "unroll_reductions_threshold": range(1, 65),
}
# A pattern for the value, and the same in words.
TEXTS = {
    "max_autotune_gemm_backends": (r"(ATEN|TRITON|CPP)(,(ATEN|TRITON|CPP))*", "ATEN, TRITON or CPP, joined by commas"),
    "max_autotune_gemm_search_space": (r"DEFAULT|EXHAUSTIVE", "DEFAULT or EXHAUSTIVE"),
}
ALLOWED = (*SWITCHES, *NUMBERS, *TEXTS)

PRESETS: dict[str, dict[str, Value]] = {
    "fast": {},
    "max": {
        "max_autotune": True,
        "coordinate_descent_tuning": True,
        "coordinate_descent_check_all_directions": True,
        "conv_1x1_as_mm": True,
        "triton.cudagraphs": True,
        "epilogue_fusion": False,
    },
}
# The fastest first.
BACKENDS = {"aoti": "AOTInductor", "jit": "torch.compile"}
PREFIX = re.compile(r"\A(options\.)?((torch\.)?_?inductor\.(config\.)?)?")

MAX_TEXT = 10_000
EXAMPLE = '{"max_autotune": true}'


@dataclass(frozen=True)
class Compilation:
    backend: str
    """One of BACKENDS fails if it cannot compile. `auto` then takes the next, and at last runs eagerly."""
    options: Options = ()


def resolve_options(preset: str, text: str) -> Options:
    """The preset's options with the user's on top, sorted, so that every spelling finds the same packages."""
    if preset not in PRESETS:
        raise WanSprintError(f"preset must be {' or '.join(PRESETS)}, not '{preset}'.")
    chosen: dict[str, Value] = {}
    for written, raw in _read_settings(text):
        name = PREFIX.sub("", written).replace("-", "_")
        if name == "dynamic" or (name == "options" and raw is None):
            continue  # torch.compile's arguments; the packages are always dynamic
        _check_name(name)
        value = _checked_value(name, raw)
        if chosen.setdefault(name, value) != value:
            raise WanSprintError(f"options: '{name}' is given twice, with different values.")
    return tuple(sorted({**PRESETS[preset], **chosen}.items()))


def _check_name(name: str) -> None:
    from torch._inductor import config, list_options  # slow to import, and most workflows set no option

    known = set(list_options())
    # That list leaves out an option's former name, which torch still takes.
    if name in ALLOWED and (name in known or hasattr(config, name)):
        return
    if name == "mode":
        raise WanSprintError("options: 'mode' is not an Inductor option. For max-autotune, set preset to max.")
    nearest = difflib.get_close_matches(name, known.intersection(ALLOWED), n=1, cutoff=0)[0]
    fault = "is not allowed: a workflow may set only tuning options" if name in known else "is not an Inductor option"
    raise WanSprintError(f"options: '{name}' {fault}. The nearest valid one is '{nearest}'.")


def _checked_value(name: str, value: object) -> Value:
    if name in NUMBERS:
        if (digits := str(value).removesuffix(".0")) in map(str, NUMBERS[name]):
            return int(digits)
        wanted = f"a whole number from {NUMBERS[name][0]} to {NUMBERS[name][-1]}"
    elif name in TEXTS:
        pattern, wanted = TEXTS[name]
        if isinstance(value, str) and re.fullmatch(pattern, text := value.upper().replace(" ", "")):
            return text
    else:
        if (word := str(value).lower()) in ("true", "1", "false", "0"):
            return word in ("true", "1")
        wanted = "true or false"
    raise WanSprintError(f"options: '{name}' must be {wanted}, not {value!r}.")


def _read_settings(text: str) -> list[tuple[str, object]]:
    """Each option with its value. Nested names are joined by dots, and a repeated one is listed twice."""
    if (tree := parse(text, "options", EXAMPLE, MAX_TEXT)) is None:
        return []
    if not isinstance(tree, ast.Dict):
        raise WanSprintError(f"options must be names and values in braces, like {EXAMPLE}.")
    return _entries(tree, "")


def _entries(tree: ast.Dict, prefix: str) -> list[tuple[str, object]]:
    entries = []
    for key, value in zip(tree.keys, tree.values, strict=True):
        name = prefix + name_of("options", key, EXAMPLE)
        if isinstance(value, ast.Dict):
            entries += _entries(value, f"{name}.")
        else:
            entries.append((name, value_of("options", name, value)))
    return entries
