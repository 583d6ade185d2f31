"""Times llama-bench with and without the plug-in.

By default it takes a random Q4_K model with the shapes of Qwen3-30B-A3B. The experts' time is the model's less that of
a twin with next to no experts. With --model it takes that file instead, alone and beside other programs.
"""

import argparse
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from gguf import GGMLQuantizationType

from . import neighbours, random_model
from .runs import llama_bench

MEASURES = {"prompt": "Prompt, ms a token", "generation": "Generation, ms a token", "peak": "Peak resident memory, MB"}


def layers_that_fit() -> int:
    """With a fifth of the memory to spare."""
    model = random_model.Model()
    whole = sum(tensor.size for tensor in random_model.tensors(model))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(model.layers, int(model.layers * 0.8 * memory / whole)))


def report(runs: dict[str, list[dict[str, float]]]) -> None:
    print("| | Stock | Plug-in | Twin | Experts' time, plug-in over stock |\n|---|---|---|---|---|")
    for measure, title in MEASURES.items():
        columns = [[run[measure] for run in each] for each in runs.values()]
        stock, plugin, twin = map(statistics.median, columns)
        digits = 0 if measure == "peak" else 1
        cells = [f"{statistics.median(c):,.{digits}f} ({min(c):,.{digits}f} to {max(c):,.{digits}f})" for c in columns]
        share = "" if measure == "peak" else f"{(plugin - twin) / (stock - twin):.2f}"
        print(f"| {title} | {' | '.join(cells)} | {share} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/bench-llama", description=__doc__, epilog="Other flags go to llama-bench.", allow_abbrev=False
    )
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--plugin", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--model", type=Path, help="a GGUF file")
    parser.add_argument("--beside", nargs="+", choices=neighbours.NEIGHBOURS, help="with --model; default: each")
    parser.add_argument("--other", type=Path, help="with --model: another libhostmoe-llama.so to compare")
    parser.add_argument("--layers", type=int, default=layers_that_fit(), help="default: as many as fit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    if arguments.layers < 1 or arguments.rounds < 1:
        parser.error("--layers and --rounds must be 1 or more")
    if arguments.model:
        preloads = {"Stock": None, "Plug-in": arguments.plugin} | (
            {"Other": arguments.other} if arguments.other else {}
        )
        beside = arguments.beside or neighbours.NEIGHBOURS
        neighbours.compare(arguments.programs, arguments.model, preloads, beside, arguments.rounds, flags)
        return
    if not {"-lm", "--load-mode"} & set(flags):
        flags += ["--load-mode", "none"]  # a mapped file would stay resident beside stock's repacked copy

    model = random_model.Model(layers=arguments.layers)
    twin = replace(model, intermediate=32, top_k=1, expert_type=GGMLQuantizationType.Q8_0)
    with tempfile.TemporaryDirectory(dir=arguments.plugin.parent) as folder:  # /tmp may be in memory
        files = Path(folder, "model.gguf"), Path(folder, "twin.gguf")
        random_model.write(model, files[0])
        random_model.write(twin, files[1])
        os.sync()
        contestants = {"stock": (files[0], None), "plug-in": (files[0], arguments.plugin), "twin": (files[1], None)}
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
        for _ in range(arguments.rounds):
            for name, (file, plugin) in contestants.items():
                runs[name].append(llama_bench(arguments.programs, file, plugin, flags))
                print(name, runs[name][-1], file=sys.stderr)
    print(f"{model.layers} layers; medians of {arguments.rounds} rounds, with their range\n")
    report(runs)


if __name__ == "__main__":
    main()
