"""Draws a profile's charts, all of one size: the time of each part as bars, and a heat map for each operation."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...util.errors import WanSprintError, figure, first_line
from .results import Profile, unwritable
from .summary import Row, compute_bound, headline, parts_at, tokens_text, total_text, whole_texts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 3
MAX_BARS = 30
COLUMNS, ROWS = 4, 3
COLOURS = {True: "#d9742b", False: "#3b7fb8"}  # The key tells whether a part is compute-bound.
# Math is not parsed, since names may hold dollar signs.
STYLE = {"text.parse_math": False, "font.size": 10, "axes.spines.top": False, "axes.spines.right": False}


def check_charts() -> None:
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        advice = "Install the pack's requirements.txt."
        raise WanSprintError(f"The charts need matplotlib ({first_line(error)}). {advice}") from None


def save_charts(profile: Profile, folder: Path) -> Iterator[Path]:
    import matplotlib.style

    total = headline(profile) or {"tokens": None, "sms": None}
    cells = [cell for cell in profile["cells"] if (cell["tokens"], cell["sms"]) == (total["tokens"], total["sms"])]
    shares = {cell["name"]: cell.get("share", 0) for cell in cells}
    operations = sorted(profile["operations"], key=lambda entry: -shares.get(entry["name"], 0))
    sheets = [operations[start : start + COLUMNS * ROWS] for start in range(0, len(operations), COLUMNS * ROWS)]
    for number, sheet in enumerate([None, *sheets]):
        path = folder / (f"heat_maps_{number}.png" if sheet else "time.png")
        with matplotlib.style.context(["default", STYLE]):
            picture = _heat_maps(profile, sheet, f"{number} of {len(sheets)}") if sheet else _time_chart(profile)
            try:
                picture.savefig(path)
            except OSError as error:
                raise unwritable(error) from None
        yield path


def _page(title: str) -> "Figure":
    from matplotlib.figure import Figure

    picture = Figure(figsize=(14, 8), dpi=100)
    picture.suptitle(title, x=0.015, ha="left", fontsize=14, fontweight="bold")
    return picture


def _time_chart(profile: Profile) -> "Figure":
    from matplotlib.patches import Patch

    picture = _page(f"Where the time goes: {profile['device']['name']}")
    picture.text(0.015, 0.925, profile["about"].get("title", ""), color="#444")
    best = headline(profile)
    if best is None:
        picture.text(0.5, 0.5, "Nothing could be measured.", ha="center")
        return picture
    totals = sorted((row for row in profile["totals"] if row["sms"] == best["sms"]), key=lambda row: row["tokens"])
    names = [row["part"] for row in parts_at(profile, best)[:MAX_BARS]]
    layout = {"left": 0.14, "right": 0.985, "top": 0.79, "bottom": 0.11, "wspace": 0.08}
    [panels] = picture.subplots(1, len(totals[-MAX_PANELS:]), sharey=True, squeeze=False, gridspec_kw=layout)
    for axes, total in zip(panels, totals[-MAX_PANELS:], strict=True):
        _bars(axes, parts_at(profile, total), names)
        gaps = f", without {total['missing']} that failed" if total["missing"] else ""
        lines = [f"the nodes add up to {figure(total['ms'])} ms{gaps}", *whole_texts(profile, total["tokens"])]
        axes.set_title("\n".join(lines), loc="left", fontsize=10)
        axes.annotate(total_text(profile, total), (0, 1.115), xycoords="axes fraction", fontweight="bold", fontsize=11)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(max(1, len(names)) - 0.4, -0.6)
    kinds = [Patch(color=COLOURS[True], label="compute-bound"), Patch(color=COLOURS[False], label="memory-bound")]
    picture.legend(handles=kinds, loc="lower center", ncols=2, frameon=False)
    return picture


def _bars(axes: "Axes", rows: list[Row], names: list[str]) -> None:
    bound = compute_bound(rows)
    shown = [row for row in rows if row["part"] in names]
    times = [row["median_ms"] for row in shown]
    colours = [COLOURS[bound[row["part"]]] for row in shown]
    bars = axes.barh([names.index(row["part"]) for row in shown], times, color=colours)
    axes.bar_label(bars, [f"{figure(row['median_ms'])} ms, {row['share']:.1%}" for row in shown], padding=4, fontsize=9)
    axes.set(xlim=(0, 1.45 * max(times, default=1)), xlabel="ms, uncompiled")
    axes.tick_params(axis="y", length=0)


def _heat_maps(profile: Profile, operations: list[dict[str, Any]], page: str) -> "Figure":
    picture = _page(f"Each node in ms, by size and SMs: sheet {page}, the largest shares first")
    layout = {"left": 0.075, "right": 0.985, "top": 0.88, "bottom": 0.05, "hspace": 0.45, "wspace": 0.5}
    grid = picture.add_gridspec(ROWS, COLUMNS, **layout)
    for index, operation in enumerate(operations):
        axes = picture.add_subplot(grid[index])
        _heat_map(axes, profile, [cell for cell in profile["cells"] if cell["name"] == operation["name"]])
        times = f" (×{len(operation['nodes'])})" if len(operation["nodes"]) > 1 else ""
        axes.set_title(operation["name"][-44:] + times, fontsize=9.5)
    return picture


def _heat_map(axes: "Axes", profile: Profile, cells: list[Row]) -> None:
    """Draws one operation's times by tokens and SMs, coloured on a log scale from its fastest cell to its slowest."""
    tokens = sorted({cell["tokens"] for cell in cells})
    sms = sorted({cell["sms"] for cell in cells})
    logs = [[math.nan] * len(sms) for _ in tokens]
    size = min(9, 50 / len(sms), 110 / len(tokens))
    for cell in cells:
        row = tokens.index(cell["tokens"])
        column = sms.index(cell["sms"])
        if "median_ms" in cell:
            logs[row][column] = math.log(max(cell["median_ms"], 1e-6))
            text = figure(cell["median_ms"])
        else:
            text = "no room" if cell["failure"].startswith("does not fit") else "failed"
        axes.text(column, row, text, ha="center", va="center", fontsize=size)
    known = [value for row in logs for value in row if not math.isnan(value)] or [0]
    # The dark end of the scale is left out, so that black text reads on every cell.
    axes.imshow(logs, "YlOrRd", aspect="auto", vmin=min(known), vmax=min(known) + 1.6 * (max(known) - min(known)) + 0.1)
    axes.set_xticks(range(len(sms)), [f"{count} SMs" if count else "whole device" for count in sms], fontsize=size)
    labels = [tokens_text(profile, count).removesuffix(" tokens") for count in tokens]
    axes.set_yticks(range(len(tokens)), labels, fontsize=size)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
