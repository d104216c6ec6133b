"""Where a job's time goes, from its nodes' times and its steps', and the drawing of that."""

from itertools import islice
from pathlib import Path

from runs import Run

from harness.client import Result

STEP, REST = "step", "rest"
KINDS = {
    "optimize": ("Optimize", "#b8473b"),
    "text": ("Text encoder", "#8a63b8"),
    "encode": ("Encode", "#4f9a6a"),
    STEP: ("A step", "#3b7fb8"),
    "decode": ("Decode", "#d9742b"),
    "save": ("Save Video", "#999999"),
    REST: ("All else", "#222222"),
}
ROWS = {"480p": "warm", "480p, first job": "first job", "480p, 16 GiB and 28.5 GiB of RAM": "16 GB card, 32 GB PC"}
SIDES = {"stock": "Stock", "balanced": "WanSprint"}


def spans_of(result: Result) -> list[tuple[str, float]]:
    """In the order in which they ran. What a sampler does beside its steps stands before them."""
    steps, spans = iter(result.output("report")["steps"]), []
    per_expert = len(result.output("report")["steps"]) // 2
    for row in result.entry["wansprint"]["times"]:
        own = list(islice(steps, per_expert)) if row["class_type"] == "KSamplerAdvanced" else []
        spans += [(row["node"] if row["node"] in KINDS else REST, row["seconds"] - sum(own))]
        spans += [(STEP, seconds) for seconds in own]
    spans.append((REST, result.seconds - sum(seconds for _, seconds in spans)))
    return [(kind, round(seconds, 3)) for kind, seconds in spans if seconds >= 0.002]


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    picture = Figure((9, 3.6), 100, layout="constrained")
    axes = picture.add_subplot(xlabel="Seconds from Queue, 832×480×81")
    labels = {}
    for group, (what, case) in enumerate(ROWS.items()):
        for number, (side, name) in enumerate(SIDES.items()):
            place, start, spans = 2.5 * group + number, 0.0, run.rows[f"{side}, {what}"]["spans"]
            for kind, seconds in spans:
                axes.barh(
                    place, seconds, 0.8, start, color=KINDS[kind][1], edgecolor="white", linewidth=0.6 * (kind == STEP)
                )
                start += seconds
            axes.annotate(f"{start:.1f}", (start, place), (4, 0), textcoords="offset points", va="center")
            labels[place] = f"{name}, {case}"
    axes.set_yticks(list(labels), list(labels.values()))
    axes.invert_yaxis()
    axes.margins(x=0.06)
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=colour, label=name) for name, colour in KINDS.values()]
    picture.legend(handles=handles, loc="outside upper right", ncols=len(KINDS), frameon=False)
    picture.savefig(path)
