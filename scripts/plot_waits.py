"""Draws the figure of docs/performance.md: hostmoe bench --waits --json | python plot_waits.py OUTPUT"""

import json
import sys

import matplotlib.pyplot as plt

LABELS = {
    "spin_then_poll": "Spin 50 ms, then 1 ms sleeps",
    "condition_variable": "Condition variable",
    "spin_then_block": "Spin 50 ms, then condition variable",
    "openmp": "OpenMP",
    "hostmoe": "hostmoe",
}
COLOURS = dict(zip(LABELS, ["#999999", "#56b4e9", "#e69f00", "#009e73", "#d5004e"], strict=True))


def main() -> None:
    rows = [json.loads(line) for line in sys.stdin]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hostmoe", "axes.spines.top": False})
    plt.rcParams["axes.spines.right"] = False
    figure = plt.figure(figsize=(10, 4), layout="constrained")
    latency, cpu = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for row in rows:
        gaps = [f"{after['gap_ms']:g}" for after in row["dispatch"]]
        medians = [after["p50_us"] for after in row["dispatch"]]
        width = 2.5 if row["policy"] == "hostmoe" else 1.2
        latency.plot(
            gaps, medians, marker="o", color=COLOURS[row["policy"]], linewidth=width, label=LABELS[row["policy"]]
        )
    latency.set(yscale="log", title="Time until every thread has begun", xlabel="Gap before the call, ms")
    latency.set_ylabel("Median, µs")
    latency.yaxis.set_major_formatter("{x:g}")
    shares = [row["cpu_percent_at_10_calls_per_s"] for row in rows]
    bars = cpu.barh([LABELS[row["policy"]] for row in rows], shares, color=[COLOURS[row["policy"]] for row in rows])
    cpu.bar_label(bars, fmt="%.1f", padding=3)
    cpu.invert_yaxis()
    cpu.margins(x=0.15)
    cpu.set(title="CPU wasted at 10 calls a second", xlabel="Percent of a core, for each worker")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None})


if __name__ == "__main__":
    main()
