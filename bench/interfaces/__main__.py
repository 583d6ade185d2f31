import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..compare.__main__ import ROOT, positive, shape
from ..compare.contest import TOO_LARGE, Row, Settings
from ..compare.machine import first_node_cores
from ..compare.problem import Shape
from ..compare.process import Process
from ..compare.report import is_right
from ..compare.weights import GGUF_TYPES, block_columns, draw_problem
from . import __doc__ as description
from . import report
from .contest import Contest
from .entries import INTERFACES, TORCH_HOSTS, entries
from .model import write_model
from .native import ON_THE_GPU
from .problem import StoredProblem

DEPS = Path(sys.prefix).parent  # The other environments lie beside ours.
SHAPES = [Shape(1152, 448, 48, 6), Shape(3072, 1280, 24, 4)]
SKEW = 0.8  # This fits the routers of Granite 3.1 1B best, on English prose.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench-interfaces", description=description)
    add = parser.add_argument
    cores = first_node_cores()
    add("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES, help="c++ is always among them")
    add("--shapes", nargs="+", type=shape, default=SHAPES, metavar="H,I,E,K")
    add("--formats", nargs="+", choices=GGUF_TYPES, default=["bf16", "q4_k", "iq3_xxs"], metavar="FORMAT")
    add("--tokens", nargs="+", type=positive, default=[1, 4, 64, 2048])
    add("--threads", type=positive, default=len(cores), help="default: the first NUMA node's cores")
    add("--skew", type=float, default=SKEW, help="the n-th expert's popularity is n to the power of minus this")
    add("--unused-slots", type=int, default=0, help="of each token, as beside llama.cpp's cache of experts on the GPU")
    add("--rounds", type=positive, default=3)
    add("--seconds", type=float, default=0.05, help="for each row in a round, and at least one call")
    add("--build", type=Path, default=ROOT / "build", help="a build folder, which is used as it is")
    add("--output", type=Path, default=ROOT / "build/interfaces", help="gets the suffixes .json and .md")
    arguments = parser.parse_args()
    if arguments.threads > len(cores):
        parser.error(f"the first NUMA node has only {len(cores)} cores")
    if not 0 <= arguments.unused_slots < min(layer.top_k for layer in arguments.shapes):
        parser.error("--unused-slots must leave each token a slot")
    arguments.cpus, arguments.build = cores[: arguments.threads], arguments.build.resolve()
    return arguments


def time_layer(arguments: argparse.Namespace, layer: Shape, format: str, probe: Process) -> list[Row]:
    chosen = [name for name in INTERFACES if name in ("c++", *arguments.interfaces)]
    chosen = [name for name in chosen if format == "bf16" or name not in TORCH_HOSTS]
    settings = Settings(arguments.cpus, sorted(set(arguments.tokens)), arguments.rounds, arguments.seconds)
    drawn = draw_problem(layer, format, arguments.skew, DEPS / "ggml/lib/libggml-base.so")
    with tempfile.TemporaryDirectory() as folder:
        problem = StoredProblem(**vars(drawn), folder=Path(folder), unused_slots=arguments.unused_slots)
        problem.write_projections()
        if TORCH_HOSTS.intersection(chosen):
            write_model(problem)
        for path in problem.folder.iterdir():  # The system would otherwise write them out during the timing.
            with path.open("rb") as file:
                os.fsync(file)
        library = str(arguments.build / "hostmoe_engine.so")
        contest = Contest(problem, settings, lambda: probe.ask("read_bandwidth", library, arguments.threads))
        return contest.run(side for name in chosen for side in entries(name, arguments.build, DEPS))


def layers(arguments: argparse.Namespace) -> Iterator[tuple[Shape, str]]:
    for layer in arguments.shapes:
        for format in arguments.formats:
            is_whole = layer.hidden % block_columns(format) == layer.intermediate % block_columns(format) == 0
            print(f"{layer}, {format}" + ("" if is_whole else ": the rows are not whole blocks"), file=sys.stderr)
            if is_whole:
                yield layer, format


def main() -> int:
    arguments = parse_arguments()
    probe = Process(sys.executable, arguments.cpus)
    rows: list[Row] = []
    try:
        for layer, format in layers(arguments):
            rows += time_layer(arguments, layer, format, probe)
            Path(f"{arguments.output}.json").write_text(json.dumps(rows, indent=1))  # An interruption loses little.
    finally:
        probe.close()
    print(text := report.markdown(rows))
    Path(f"{arguments.output}.md").write_text(text)
    ours = [row for row in rows if row["is_ours"] and row.get("cannot_run") not in (TOO_LARGE, ON_THE_GPU)]
    return 0 if ours and all(map(is_right, ours)) else 1


if __name__ == "__main__":
    sys.exit(main())
