import argparse
import json
import sys
from pathlib import Path

from . import __doc__ as description
from . import report
from .contest import TOO_LARGE, Contest, Row, Settings
from .entries import entries
from .machine import first_node_cores
from .problem import Shape
from .process import Process
from .weights import GGUF_TYPES, OWN_BLOCKS, block_columns, draw_problem

ROOT = Path(__file__).parents[2]
SHAPES = [Shape(2048, 768, 128, 8), Shape(2880, 2880, 32, 4), Shape(4096, 2048, 256, 6)]
FORMATS = [
    "q4_k",
    "q5_k",
    "q6_k",
    "q8_0",
    "q4_0",
    "iq4_xs",
    "q2_k",
    "iq3_xxs",
    "iq2_xxs",
    "mxfp4",
    "fp8",
    "int4",
    "bf16",
]
NAMES = ["hostmoe", "ggml", "kt-kernel", "transformers"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def shape(text: str) -> Shape:
    parsed = Shape(*map(positive, text.split(",")))
    if parsed.top_k > parsed.experts:
        raise ValueError
    return parsed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/compare", description=description)
    add = parser.add_argument
    cores = first_node_cores()
    add("--shapes", nargs="+", type=shape, default=SHAPES, metavar="H,I,E,K")
    add("--formats", nargs="+", choices=[*GGUF_TYPES, *OWN_BLOCKS], default=FORMATS, metavar="FORMAT")
    add("--tokens", nargs="+", type=positive, default=[1, 4, 32, 512])
    add("--threads", type=positive, default=len(cores), help="default: the first NUMA node's cores")
    add("--skew", type=float, default=0, help="the n-th expert's popularity is n to the power of minus this")
    add("--rounds", type=positive, default=5)
    add("--seconds", type=float, default=0.2, help="for each contestant in a round, and at least one call")
    add("--without", nargs="+", choices=NAMES[1:], default=[], help="peers to leave out")
    more = "one more peer: its name, a library that implements bench/compare/engine.hpp, and its configurations"
    add("--engine", nargs="+", action="append", default=[], metavar="WORD", help=more)
    add("--build", type=Path, default=ROOT / "build", help="where the engines are built")
    add("--output", type=Path, default=ROOT / "build/comparison", help="gets the suffixes .json, .md and .svg")
    arguments = parser.parse_args()
    if any(len(words) < 3 for words in arguments.engine):
        parser.error("--engine takes a name, a library and at least one configuration")
    if arguments.threads > len(cores):
        parser.error(f"the first NUMA node has only {len(cores)} cores")
    arguments.cpus = cores[: arguments.threads]
    return arguments


def compare(arguments: argparse.Namespace, probe: Process) -> list[Row]:
    library, deps = str(arguments.build / "hostmoe_engine.so"), Path(sys.prefix).parent  # beside our own environment
    settings = Settings(arguments.cpus, arguments.tokens, arguments.rounds, arguments.seconds)
    rows: list[Row] = []
    for layer in arguments.shapes:
        for format in arguments.formats:
            if layer.hidden % block_columns(format) or layer.intermediate % block_columns(format):
                print(f"{layer}, {format}: the rows are not whole blocks", file=sys.stderr)
                continue
            print(f"{layer}, {format}", file=sys.stderr)
            problem = draw_problem(layer, format, arguments.skew, deps / "ggml/lib/libggml-base.so")
            contest = Contest(problem, settings, lambda: probe.ask("read_bandwidth", library, arguments.threads))
            everyone = entries(format, arguments.build, deps, arguments.engine)
            rows += contest.run(entry for entry in everyone if entry.name not in arguments.without)
            Path(f"{arguments.output}.json").write_text(json.dumps(rows, indent=1))  # an interruption loses little
    return rows


def main() -> int:
    arguments = parse_arguments()
    probe = Process(sys.executable, arguments.cpus)
    try:
        rows = compare(arguments, probe)
    finally:
        probe.close()
    print(text := report.markdown(rows))
    Path(f"{arguments.output}.md").write_text(text)
    if not report.best_rows(rows):
        return 1
    report.plot(rows, Path(f"{arguments.output}.svg"))
    ours = [row for row in rows if row["name"] == "hostmoe" and row.get("cannot_run") != TOO_LARGE]
    return 0 if all(map(report.is_right, ours)) else 1


if __name__ == "__main__":
    sys.exit(main())
