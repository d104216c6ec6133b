"""Derives shares, rates and sums from a profile's cells. A cell is one operation at one token count and SM count."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from ...util.errors import figure
from ..program import AS_GIVEN
from .results import Profile

Row = dict[str, Any]
MAX_REASONS = 3


def summarize(profile: Profile) -> None:
    """Fills in `parts` and `totals` for each token count and SM count. A part with a failed cell gets no row."""
    members = {entry["name"]: entry["nodes"] for entry in profile["operations"]}
    cells_by_size: dict[tuple[int, int | None], list[Row]] = defaultdict(list)
    for cell in profile["cells"]:
        if "median_ms" in cell:
            cells_by_size[cell["tokens"], cell["sms"]].append(cell)
    profile["parts"] = []
    profile["totals"] = []
    for (tokens, sms), cells in cells_by_size.items():
        by_name = {cell["name"]: cell for cell in cells}
        total = sum(cell["median_ms"] * len(members[cell["name"]]) for cell in cells)
        for cell in cells:
            cell.update(_rates(cell), share=cell["median_ms"] * len(members[cell["name"]]) / (total or 1))
        parts: dict[str, list[Any]] = defaultdict(list)
        for name, nodes in members.items():
            for node in nodes:
                parts[node["part"]].append(by_name.get(name))
        for part, found in parts.items():
            if all(found):
                row = {key: sum(cell[key] for cell in found) for key in ("median_ms", "flops", "bytes")}
                spreads = [cell["spread_ms"] for cell in found]
                row["spread_ms"] = None if None in spreads else sum(spreads)
                row["share"] = row["median_ms"] / (total or 1)
                profile["parts"].append({"part": part, "tokens": tokens, "sms": sms, **row, **_rates(row)})
        profile["totals"].append({"tokens": tokens, "sms": sms, "ms": total, "missing": len(members) - len(cells)})


def _rates(row: Row) -> Row:
    seconds = max(row["median_ms"], 1e-9) / 1000
    return {"tflops": row["flops"] / seconds / 1e12, "gbps": row["bytes"] / seconds / 1e9}


def compute_bound(rows: Sequence[Row]) -> dict[str, bool]:
    """Tells for each part whether its FLOPs would take over half as long as its bytes, at the best rates in `rows`."""
    best_flops = max((row["flops"] / row["median_ms"] for row in rows), default=0)
    best_bytes = max((row["bytes"] / row["median_ms"] for row in rows), default=0)
    return {row["part"]: 2 * row["flops"] * best_bytes > row["bytes"] * best_flops for row in rows}


def headline(profile: Profile) -> Row | None:
    """Returns the total to show first: one with no failed cell, at the most tokens, on the most SMs."""
    return max(profile["totals"], key=lambda row: (not row["missing"], row["tokens"], row["sms"] or 0), default=None)


def parts_at(profile: Profile, total: Row) -> list[Row]:
    """Returns the parts at the token count and SM count of a total, the slowest first."""
    rows = [row for row in profile["parts"] if (row["tokens"], row["sms"]) == (total["tokens"], total["sms"])]
    return sorted(rows, key=lambda row: -row["median_ms"])


def tokens_text(profile: Profile, tokens: int) -> str:
    """Names a token count as it was given, which may be a video's size."""
    if tokens == AS_GIVEN:
        return "the given sizes"
    sizes = dict(zip(profile["grid"]["token_counts"], profile["grid"].get("video_sizes", ()), strict=False))
    return sizes.get(tokens) or f"{tokens:,} tokens"


def total_text(profile: Profile, total: Row) -> str:
    return tokens_text(profile, total["tokens"]) + (f" on {total['sms']} SMs" if total["sms"] else "")


def whole_texts(profile: Profile, tokens: int) -> list[str]:
    """Describes the times of what was measured in one piece, such as the real block, at one token count."""
    texts = []
    for row in profile["wholes"]:
        if row["tokens"] == tokens and "median_ms" in row:
            step = f", so a step takes {figure(row['step_s'])} s" if "step_s" in row else ""
            texts.append(f"{row['name']} takes {figure(row['median_ms'])} ms{step}")
    return texts


def headline_texts(profile: Profile) -> list[str]:
    """Describes the real block's time at each token count."""
    texts = {tokens: whole_texts(profile, tokens) for tokens in profile["grid"]["token_counts"]}
    return [f"{tokens_text(profile, tokens)}: {some[0]}." for tokens, some in texts.items() if some]


def fault_texts(profile: Profile) -> list[str]:
    reasons = Counter(row["failure"].split(": it needs")[0] for row in profile["cells"] if "failure" in row)
    failed = [row for row in profile["wholes"] if "failure" in row]
    return [
        *filter(None, [profile["no_partitions"]]),
        *(f"{count} cells failed: {reason}" for reason, count in reasons.most_common(MAX_REASONS)),
        *(f"{row['name']} failed at {tokens_text(profile, row['tokens'])}: {row['failure']}" for row in failed),
    ]


def plain_table(profile: Profile) -> str:
    total = headline(profile)
    if total is None:
        return "Nothing could be measured."
    rows: list[Sequence[str]] = [("part", "median ms", "spread ms", "share", "TFLOP/s", "GB/s")]
    for row in parts_at(profile, total):
        times = [figure(row["median_ms"]), figure(row["spread_ms"])]
        rates = [figure(row["tflops"]), figure(row["gbps"])]
        rows.append((row["part"], *times, f"{row['share']:.1%}", *rates))
    rows.append(("all nodes", figure(total["ms"])))
    width = max(len(row[0]) for row in rows)
    lines = [name.ljust(width) + "".join(text.rjust(11) for text in rest) for name, *rest in rows]
    return "\n".join([f"{profile['device']['name']}, {total_text(profile, total)}", *lines])
