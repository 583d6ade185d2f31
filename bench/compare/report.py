"""Turns the rows of a comparison into Markdown and a plot."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from .contest import Row

# Twice what rounding the activations costs any engine. Beyond it, a configuration has not computed the same layer.
ERROR_LIMIT = 0.05


MARKS: dict[str, tuple[str, Callable[[Row, Row], bool]]] = {
    "†": ("not alternated with hostmoe, for lack of memory", lambda row, ours: row["heat"] != ours["heat"]),
    "‡": ("less than half of its memory is in huge pages", lambda row, _: row["huge_page_share"] < 0.5),
    "§": ("the layer is less than 4 times the L3 caches", lambda row, _: row["times_the_cache"] < 4),
}


class Cell(NamedTuple):
    shape: str
    format: str
    tokens: int


def is_right(row: Row) -> bool:
    return "error" in row and row["error"] <= ERROR_LIMIT


def best_rows(rows: list[Row]) -> dict[Cell, dict[str, Row]]:
    """For each cell and contestant. Peers get their fastest configuration, and hostmoe its default."""
    cells: dict[Cell, dict[str, Row]] = defaultdict(dict)
    for row in filter(is_right, rows):
        best, name = cells[Cell(row["shape"], row["format"], row["tokens"])], row["name"]
        if name == "hostmoe" and row["configuration"] != "automatic":
            name += ", " + row["configuration"].replace("_", " ")
        if name not in best or row["median_us"] < best[name]["median_us"]:
            best[name] = row
    return {cell: best for cell, best in cells.items() if "hostmoe" in best}


def speed_ups(rows: list[Row]) -> dict[str, dict[Cell, float]]:
    """hostmoe's over each peer."""
    ratios: dict[str, dict[Cell, float]] = defaultdict(dict)
    for cell, best in best_rows(rows).items():
        for name, row in best.items():
            if row["name"] != "hostmoe":
                ratios[name][cell] = row["median_us"] / best["hostmoe"]["median_us"]
    return ratios


def table(heading: list[str], lines: list[list[str]]) -> str:
    return "".join("| " + " | ".join(line) + " |\n" for line in [heading, ["---"] * len(heading), *lines])


def summary(rows: list[Row]) -> str:
    tokens = sorted({cell.tokens for cell in best_rows(rows)})

    def mean(values: list[float]) -> str:
        return f"{statistics.geometric_mean(values):.2f}" if values else ""

    lines = [
        [name, str(len(ratios)), mean(list(ratios.values()))]
        + [mean([ratio for cell, ratio in ratios.items() if cell.tokens == count]) for count in tokens]
        + [str(sum(ratio < 1 for ratio in ratios.values()))]
        for name, ratios in speed_ups(rows).items()
    ]
    return table(["Speed-up over", "Cells", "Geometric mean", *[f"Tokens: {n}" for n in tokens], "Cells lost"], lines)


def marks(row: Row, ours: Row) -> str:
    return "".join(mark for mark, (_, applies) in MARKS.items() if applies(row, ours))


def details(rows: list[Row]) -> str:
    cells = best_rows(rows)
    names = list(dict.fromkeys(name for best in cells.values() for name in best))

    def describe(row: Row, ours: Row) -> str:
        low, high = row["range_us"]
        spread = 50 * (high - low) / row["median_us"]
        return f"{row['median_us']:,.0f} ±{spread:.0f}% ({row['error']:.2%}){marks(row, ours)}"

    def share(row: Row) -> str:
        return f"{row['weight_bytes'] / row['median_us'] / 1e3 / row['read_gb_per_s']:.0%}"

    lines = [
        [
            *map(str, cell),
            share(best["hostmoe"]),
            *[describe(best[name], best["hostmoe"]) if name in best else "" for name in names],
        ]
        for cell, best in cells.items()
    ]
    return table(["Shape", "Format", "Tokens", "Of the read bandwidth", *names], lines)


def absences(rows: list[Row]) -> Iterator[str]:
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        if not is_right(row):
            reason = row.get("cannot_run") or f"its error exceeds {ERROR_LIMIT:.0%}"
            layers[f"{row['name']}, {row['configuration']}: {reason}"][f"{row['format']} at {row['shape']}"] = None
    return (f"- {what} ({', '.join(formats)})\n" for what, formats in layers.items())


def markdown(rows: list[Row]) -> str:
    legend = "Microseconds: the median of the rounds, half their range, and the error.\n"
    legend += "".join(f"{mark}: {meaning}.\n" for mark, (meaning, _) in MARKS.items())
    return "\n".join([legend, details(rows), summary(rows), "Not counted:\n", "".join(absences(rows))])


def plot(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt  # takes a second
    from matplotlib.ticker import LogLocator

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hostmoe"})
    cells = best_rows(rows)
    formats = list(dict.fromkeys(cell.format for cell in cells))
    tokens = sorted({cell.tokens for cell in cells})
    figure = plt.figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(tokens), sharex=True, sharey=True, squeeze=False)[0]
    for panel, count in zip(panels, tokens, strict=True):
        for name, ratios in speed_ups(rows).items():
            by_format = defaultdict(list)
            for cell, ratio in ratios.items():
                if cell.tokens == count:
                    by_format[formats.index(cell.format)].append(ratio)
            means = [statistics.geometric_mean(each) for each in by_format.values()]
            panel.plot(means, list(by_format), "o", label=f"hostmoe over {name}")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=f"{count} token{'s' * (count > 1)}")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.5)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.grid(color="0.92")
    panels[0].set_yticks(range(len(formats)), formats)
    panels[0].invert_yaxis()
    figure.supxlabel("How many times as fast hostmoe is: the geometric mean over the shapes", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})
