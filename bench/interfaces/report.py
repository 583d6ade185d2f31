"""Holds each of our rows against the C++ row and against its host's own path, in Markdown."""

from collections.abc import Iterable
from typing import NamedTuple

from ..compare.contest import Row
from ..compare.report import absences, is_right, table
from .entries import BASE, SIMULATED

WORST = 10  # Each list of gaps has so many.


class Result(NamedTuple):
    ours: Row
    base: Row | None
    own: Row | None  # The host's fastest path that is right.

    @property
    def layer(self) -> str:
        return f"{self.ours['format']} at {self.ours['shape']}"


def results(rows: list[Row]) -> list[Result]:
    right = list(filter(is_right, rows))

    def fastest(ours: Row, **wanted: object) -> Row | None:
        wanted |= {key: ours[key] for key in ("shape", "format", "tokens")}
        found = (row for row in right if wanted.items() <= row.items())
        return min(found, key=lambda row: row["median_us"], default=None)

    return [
        Result(row, fastest(row, name=BASE), fastest(row, host=row["host"], is_ours=False))
        for row in right
        if row["is_ours"]
    ]


def first_calls(found: list[Result]) -> list[Result]:
    """The fewest tokens are timed first, so only those calls are a layer's first."""
    fewest = min((result.ours["tokens"] for result in found), default=0)
    return [result for result in found if result.ours["tokens"] == fewest]


def starts(found: list[Result]) -> str:
    def line(result: Result) -> list[str]:
        ours, _, own = result
        times = [
            f"{1e3 * ours[key]:,.1f}" + (f" ({1e3 * own[key]:,.1f})" if own else "")
            for key in ("start_s", "load_s", "first_call_s")
        ]
        return [ours["name"], *times, "; ".join(ours["said"])]

    heading = ["Interface", "Start-up, ms (host's own)", "Load", "First call", "hostmoe says"]
    return table(heading, [line(result) for result in first_calls(found)])


def calls(found: list[Result]) -> str:
    def describe(row: Row) -> list[str]:
        low, high = row["range_us"]
        return [f"{row['median_us']:,.0f} ±{50 * (high - low) / row['median_us']:.0f}%", f"{row['error']:.2%}"]

    def line(result: Result) -> list[str]:
        ours, base, own = result
        time = ours["median_us"]
        overhead = f"{time - base['median_us']:+,.0f} ({time / base['median_us'] - 1:+.0%})" if base else ""
        if base is ours:
            overhead = f"reads at {ours['weight_bytes'] / time / 1e3 / ours['read_gb_per_s']:.0%} of the bandwidth"
        beside = ["none ran" if ours["host"] else "", "", "", ""]
        if own:
            beside = [own["configuration"], *describe(own), f"{own['median_us'] / time:.2f}"]
        is_apart = any(row and row["heat"] != ours["heat"] for row in (base, own))
        return [str(ours["tokens"]), ours["name"] + "†" * is_apart, *describe(ours), overhead, *beside]

    heading = ["Tokens", "Interface", "µs", "Error", "Over C++", "Host's own path", "µs", "Error", "Speed-up"]
    return table(heading, [line(result) for result in sorted(found, key=lambda result: result.ours["tokens"])])


def gaps(title: str, pairs: Iterable[tuple[Result, Row | None]], *keys: str) -> str:
    """Where the sum of those figures is the largest multiple of another row's."""

    def milliseconds(row: Row) -> float:
        return sum(float(row[key]) * (1e-3 if key.endswith("_us") else 1e3) for key in keys)

    measured = [
        (milliseconds(result.ours), milliseconds(other), result)
        for result, other in pairs
        if other and result.ours["name"] not in (BASE, SIMULATED)
    ]
    lines = [
        [
            f"{ours / theirs:.2f}",
            result.ours["name"],
            result.layer,
            str(result.ours["tokens"]),
            f"{ours:,.3f}",
            f"{theirs:,.3f}",
        ]
        for ours, theirs, result in sorted(measured, key=lambda gap: gap[1] / gap[0])[:WORST]
    ]
    return table([title, "Interface", "Layer", "Tokens", "Ours, ms", "Theirs, ms"], lines)


def worst_gaps(found: list[Result]) -> list[str]:
    firsts = [(result, result.own if result.ours["host"] else result.base) for result in first_calls(found)]
    return [
        gaps("Start-up, over the host's own or C++", firsts, "start_s"),
        gaps("Load and first call, over the same", firsts, "load_s", "first_call_s"),
        gaps("A call, over C++", [(result, result.base) for result in found], "median_us"),
        gaps("A call, over the host's own", [(result, result.own) for result in found], "median_us"),
    ]


def markdown(rows: list[Row]) -> str:
    found = results(rows)
    parts = ["Calls are the median of the rounds, and half their range. †: not alternated, for lack of memory.\n"]
    for layer in dict.fromkeys(result.layer for result in found):
        own = [result for result in found if result.layer == layer]
        parts += [f"## {layer}, {own[0].ours['times_the_cache']:.1f} times the L3 caches\n", starts(own), calls(own)]
    return "\n".join([*parts, "## Not counted\n", "".join(absences(rows)), "## The worst gaps\n", *worst_gaps(found)])
