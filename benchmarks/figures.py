"""Writes docs/figures.md from `figures.template.md` and the saved runs. It measures nothing, and needs no GPU.

Each table is made from one run: the newest that has all of the table's rows.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import estimate
import forecast_curves
from runs import RESULTS, Row, Run

TEMPLATE = Path(__file__).with_name("figures.template.md")
PAGE = Path(__file__).resolve().parents[1] / "docs/figures.md"
# A run with one of these flags measured something other than what the page describes.
OTHER_SUBJECTS = ("--tiny", "--weights", "--without-triton", "--density", "--kernels")
SIZES = {"480p": "832x480x81", "720p": "1280x720x81"}
TWINS = ("plain", "outliers", "offsets", "scaled_heads", "bad_layer")
STOCK_ON_FP8 = "Stock, fp8_scaled file"

Rows = dict[str, Row]
Cells = list[list[str]]
"""Holds a table, with its header first."""


def job(rows: Rows) -> Cells:
    sides = {"stock": "Stock", "stock on cuDNN": "Stock on cuDNN attention"}
    sides |= {quality: f"`{quality}`" for quality in ("exact", "balanced", "fastest")}
    table = [["Job", *SIZES]]
    for side, name in sides.items():
        cells = [name]
        for size in SIZES:
            seconds = rows[f"{side}, {size}"]["job_s"]
            gain = rows[f"stock, {size}"]["job_s"] / seconds
            cells.append(f"{seconds:.1f} s" if side == "stock" else f"{seconds:.1f} s ({gain:.1f}×)")
        table.append(cells)
    return table


def pcs(rows: Rows) -> Cells:
    cases = {
        "480p": "The whole card, and plenty of RAM",
        "480p, 16 GiB and 28.5 GiB of RAM": "16 GiB of VRAM, 28.5 GiB of RAM free",
        "480p, 12 GiB and 13 GiB of RAM": "12 GiB of VRAM, 13 GiB of RAM free",
    }
    table = [["PC", "Stock", "`balanced`", "Stock reads, GiB", "`balanced` reads, GiB"]]
    for case, name in cases.items():
        stock, ours = (rows[f"{side}, {case}"] for side in ("stock", "balanced"))
        times = f"{stock['job_s']:.1f} s", f"{ours['job_s']:.1f} s ({stock['job_s'] / ours['job_s']:.1f}×)"
        table.append([name, *times, f"{stock['read_gib']:.1f}", f"{ours['read_gib']:.1f}"])
    return table


def sheet(rows: Rows) -> Cells:
    cases = {"whole": "The whole card", "small": "16 GiB of VRAM", "pc": "The same, 28.5 GiB of RAM free"}
    for case in (*cases, "workers"):
        digests = rows[case]["digests"]
        if digests != rows["whole"]["digests"][: len(digests)]:
            raise ValueError(f"The clips of {case} differ, and the page says that they do not.")
    table = [["Case", "A clip", "Busy"], ["The canvas", f"{rows['balanced, canvas']['job_s']:.1f} s", ""]]
    return table + [
        [name, f"{rows[case]['clip_s']:.1f} s", f"{rows[case]['busy']:.1%}"] for case, name in cases.items()
    ]


def long_job(rows: Rows) -> Cells:
    stock, ours = (rows[f"{side}, 480p, 20 steps"]["job_s"] for side in ("stock", "fastest"))
    return [["Stock", "`fastest`"], [f"{stock:.0f} s", f"{ours:.0f} s ({stock / ours:.1f}×)"]]


def with_sparse(rows: Rows) -> Cells:
    table = [["Job", "Every call", "`fastest`"]]
    for model, name in forecast_curves.MODELS.items():
        every, ours = (rows[f"{model}, euler, {row}"] for row in ("fastest with every call", "fastest"))
        table.append([name, f"{every['psnr']:.1f}", f"{ours['psnr']:.1f} ({ours['calls']:.1f} calls)"])
    return table


def start(rows: Rows) -> Cells:
    first = f"{rows['stock, 480p, first job']['job_s']:.1f} s"
    return [
        ["Job", "Stock", "`balanced`"],
        ["The first ever", first, f"{rows['balanced, 480p, first job']['job_s']:.1f} s"],
        ["The first after a restart", first, f"{rows['balanced, 480p, first job after a restart']['job_s']:.1f} s"],
        ["A later one", *(f"{rows[f'{side}, 480p']['job_s']:.1f} s" for side in ("stock", "balanced"))],
    ]


def small_card(rows: Rows) -> Cells:
    whole, lean = (rows[f"balanced, {case}"]["step_s"] for case in ("480p", "480p, 6 GiB"))
    return [
        ["VRAM", "A step"],
        ["The whole card", f"{whole:.2f} s"],
        ["6 GiB", f"{lean:.2f} s ({whole / lean:.0%} of the speed)"],
    ]


def lora_change(rows: Rows) -> Cells:
    def cost(side: str) -> str:
        seconds = rows[f"{side}, 480p, after a LoRA change"]["job_s"]
        return f"{seconds:.1f} s ({seconds / rows[f'{side}, 480p']['job_s'] - 1:+.0%})"

    return [
        ["Job at 480p", "Stock", "`balanced`"],
        ["After a change of both LoRAs' strength", cost("stock"), cost("balanced")],
    ]


def vae(rows: Rows) -> Cells:
    table = [["Case", "Encode, s", "Decode, s", "Peak VRAM, GiB"]]
    cases = {
        "stock, VAE, 480p": "Stock, 480p",
        "balanced, VAE, 480p": "WanSprint, 480p",
        "stock, VAE, 720p, all GiB": "Stock, 720p",
        "balanced, VAE, 720p, all GiB": "WanSprint, 720p",
        "balanced, VAE, 720p, 3 GiB": "WanSprint, 720p in 3 GiB",
    }
    for case, name in cases.items():
        row = rows[case]
        peak = f"{row['vram_gib']:.1f}" if "vram_gib" in row else ""
        table.append([name, f"{row['encode_s']:.2f}", f"{row['decode_s']:.2f}", peak])
    return table


def machines(rows: Rows) -> Cells:
    cases = {
        "all tools, INT8": "AOTInductor, INT8",
        "all tools, FP8": "AOTInductor, FP8",
        "no C++ or toolkit, INT8": "No C++ compiler: torch.compile, INT8",
        "no compiler or Triton, auto": "No Triton: uncompiled, `auto`",
        "no compiler or Triton, INT8": "No Triton: uncompiled, `int8`",
    }
    gains = [[name, f"{rows[case]['times_as_fast_as_stock']:.2f}×"] for case, name in cases.items()]
    return [["What runs", "A step, against stock"], *gains]


def recipe(rows: Rows) -> Cells:
    table = [["Side", "Blocks", "Set-up, s", "A step, ms"]]
    for side, name in {"recipe": "The recipe", "wansprint": "WanSprint"}.items():
        row = rows[side]
        table.append([name, str(row["blocks"]), f"{row['set_up_s']:.0f}", f"{row['step_ms']:.1f}"])
    return table


def qualities(rows: Rows) -> Cells:
    table = [["Job", "Plain", "Outliers", "Offsets", "Scaled heads", "Bad layer"]]
    for schedule in ("4 steps", "20 steps"):
        for side, name in {STOCK_ON_FP8: "stock", "balanced": "`balanced`", "fastest": "`fastest`"}.items():
            if side == "fastest" and f"plain, {schedule}, {side}" not in rows:
                continue
            twins = [rows[f"{twin}, {schedule}, {side}"] for twin in TWINS]
            table.append([f"{schedule}, {name}", *(f"{row['psnr']:.1f}" for row in twins)])
            if side == "fastest":
                table.append(["Attention's work that it skips", *(f"{row['skipped']:.0%}" for row in twins)])
    return table


def settings(rows: Rows) -> Cells:
    names = {
        "Attention exact": "Exact attention, as in `exact`",
        "Attention 8bit, all-INT8 kernel": "8-bit attention, the RTX cards' all-INT8 kernel",
        "Attention 8bit, Hopper kernel": "8-bit attention, the Hopper kernel",
        "Quantize int8": "INT8 weights",
        "Quantize int8, Attention 8bit": "INT8 weights and 8-bit attention, as in `balanced`",
        "Quantize fp8": "FP8 weights",
        STOCK_ON_FP8: "For scale: stock on the `fp8_scaled` file",
    }
    table = [["Setting", "PSNR"]]
    for setting, name in names.items():
        table.append([name, f"{rows[f'plain, 4 steps, {setting}']['psnr']:.1f}"])
    return table


def sparse_picture(rows: Rows) -> Cells:
    cases = {
        "WanSprint, by tolerance: 0.1": "WanSprint at the default tolerance, 0.1",
        "WanSprint, by tolerance: 0.25": "WanSprint at 0.25",
        "comfy-kitchen's sol_attn, by tau: 1.3": "`sol_attn` as ComfyUI's node sets it",
        "The same, told to keep the first frame: 1.3": "`sol_attn` keeping the first frame",
    }
    cells = [[name, f"{rows[case]['skipped']:.0%}", f"{rows[case]['psnr']:.1f}"] for case, name in cases.items()]
    return [["Attention", "Work skipped", "PSNR"], *cells]


def attention(rows: Rows) -> Cells:
    """Lists each kernel at its faster pipeline depth."""
    kernels = (
        "SDPA's cuDNN kernel",
        "SDPA's flash kernel",
        "comfy-kitchen's INT8",
        "WanSprint's Hopper kernel",
        "WanSprint's all-INT8 kernel",
        "WanSprint's all-INT8 kernel, as built for sm_86",
    )
    table = [["Kernel", "480p, ms", "720p, ms"]]
    for kernel in kernels:
        table.append([kernel, *(f"{_faster_depth(rows, f'{size}, {kernel}'):.1f}" for size in SIZES.values())])
    return table


def _faster_depth(rows: Rows, what: str) -> float:
    times = [row["ms"] for name, row in rows.items() if name.replace(" with three stages", "") == what]
    if not times:
        raise KeyError(what)
    return min(times)


def attention_errors(rows: Rows) -> Cells:
    gaussian = rows["errors, Gaussian, logits of deviation 1"]["backends"]
    sets = [row["backends"] for row in rows.values() if "backends" in row]
    table = [["Kernel", "Gaussian inputs", f"Worst of {len(sets)} sets", "Worst under the guard"]]
    for kernel in ("WanSprint's Hopper kernel", "WanSprint's all-INT8 kernel", "comfy-kitchen's INT8"):
        worst = [max(errors[kernel][how] for errors in sets) for how in ("alone", "guarded")]
        table.append([kernel, *(f"{error:.3f}" for error in (gaussian[kernel]["alone"], *worst))])
    return table


def matmuls(rows: Rows) -> Cells:
    portable = [row for name, row in rows.items() if name.startswith("triton_")]
    kernels = {"INT8, WanSprint's Hopper kernel": rows["hopper_int8"]}
    kernels["INT8, WanSprint's portable kernel"] = min(portable, key=lambda row: row["ms"])
    kernels["INT8, `torch._int_mm`"] = rows["int_mm"]
    kernels["FP8, `torch._scaled_mm`"] = rows["scaled_mm"]
    cells = [[name, f"{row['ms']:.1f}", f"{row['layers_ms']:.1f}"] for name, row in kernels.items()]
    return [["Kernel", "Matmuls, ms", "Whole layers, ms"], *cells]


def block(rows: Rows) -> Cells:
    cases = {
        "eager": "Uncompiled, exact attention",
        "fast": "Compiled, exact attention",
        "fast, auto attention": "Compiled, `auto` attention",
        "fast, auto attention, no guard": "The same without the guard",
    }
    table = [["Block", "480p, ms", "720p, ms"]]
    for case, name in cases.items():
        table.append([name, *(f"{rows[f'{size}, {case}']['ms']:.1f}" for size in SIZES.values())])
    return table


def ranks(rows: Rows) -> Cells:
    counts = (2, 4, 8)
    table = [["Modelled gain", *(f"{count} cards" for count in counts)]]
    for name, size in SIZES.items():
        for link in ("20 GB/s", "300 GB/s"):
            gains = [rows[f"{size}, {count} ranks"]["model"][link]["gain"] for count in counts]
            table.append([f"{name} at {link}", *(f"{gain:.1f}×" for gain in gains)])
    return table


class Table(NamedTuple):
    benchmark: str
    cells: Callable[[Rows], Cells]
    """Raises KeyError if the run lacks a row."""


TABLES = {
    "job": Table("video", job),
    "pcs": Table("video", pcs),
    "sheet": Table("sheet", sheet),
    "long_job": Table("video", long_job),
    "forecast": Table("forecast", forecast_curves.table),
    "with_sparse": Table("forecast", with_sparse),
    "start": Table("video", start),
    "small_card": Table("video", small_card),
    "lora_change": Table("video", lora_change),
    "vae": Table("video", vae),
    "machines": Table("small", machines),
    "recipe": Table("pipeline", recipe),
    "qualities": Table("picture", qualities),
    "settings": Table("picture", settings),
    "sparse_picture": Table("sparse_picture", sparse_picture),
    "attention": Table("attention", attention),
    "attention_errors": Table("attention", attention_errors),
    "matmuls": Table("matmul", matmuls),
    "block": Table("block", block),
    "ranks": Table("ranks", ranks),
}


def saved_runs(folder: Path = RESULTS) -> list[Run]:
    return [Run.load(path) for path in sorted(folder.glob("*.json"))]


def run_for(table: Table, runs: Iterable[Run]) -> Run | None:
    """Returns the newest run that fills the table. One that its benchmark saved goes before one that was copied."""
    for run in sorted(runs, key=lambda run: (not run.copied_from, run.date), reverse=True):
        if run.benchmark != table.benchmark or any(flag in run.command for flag in OTHER_SUBJECTS):
            continue
        try:
            table.cells(run.rows)
        except KeyError:
            continue
        return run
    return None


def markdown(cells: Cells) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([header, "|---" * len(cells[0]) + "|", *body])


def caption(run: Run) -> str:
    versions = [f"{name} {run.versions[name]}" for name in ("torch", "ComfyUI") if name in run.versions]
    facts = ", ".join([run.device, *versions, f"commit {run.commit}"])
    link = "Copied run" if run.copied_from else "Run"
    return f"*[{link}](../benchmarks/results/{run.file_name}) of `scripts/bench {run.benchmark}`: {facts}.*"


def page(runs: list[Run]) -> str:
    """Fills the template. A section is left out if no run fills its table."""
    later_cards = [card for card in estimate.ALL_CARDS.values() if card.fp8]
    values = {
        "estimate": markdown(estimate.rows()),
        "over_sage": estimate.gain(later_cards, estimate.with_sage, efficiencies=[0.85]),
    }
    for name, table in TABLES.items():
        run = run_for(table, runs)
        if run is not None:
            values[name] = f"{markdown(table.cells(run.rows))}\n\n{caption(run)}"
    missing = [f"{{{name}}}" for name in TABLES if name not in values]
    sections = re.split(r"(?m)^(?=#)", TEMPLATE.read_text(encoding="utf-8"))
    kept = [section for section in sections if not any(name in section for name in missing)]
    return "".join(kept).format_map(values).rstrip() + "\n"


def main() -> None:
    runs = saved_runs()
    PAGE.write_text(page(runs), encoding="utf-8")
    used = [run_for(table, runs) for table in TABLES.values()]
    for run in runs:
        if run not in used:
            print(f"No table uses {run.file_name}.")


if __name__ == "__main__":
    main()
