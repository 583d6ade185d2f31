#!/usr/bin/env python3
"""Times the Python package beside transformers: a call's overhead, and a whole model."""

import argparse
import functools
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import hostmoe
import hostmoe.transformers

BUILT_IN = ("eager", "grouped_mm", "batched_mm")


def alternate(contestants: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, float]:
    """The median seconds of a call, after a round that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, call in contestants.items():
            start = time.perf_counter()
            for _ in range(calls):
                call()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def overhead(arguments: argparse.Namespace) -> None:
    """Without tokens the library has nothing to do, so the whole time bounds that of the binding."""
    weights = np.ones((2, 32, 32), np.float32)
    layer = hostmoe.Backend().load(hostmoe.Experts(weights, weights, weights))
    arrays = np.ones((0, 32), np.float32), np.ones((0, 2), np.int64), np.ones((0, 2), np.float32)

    def calls(name: str, states: Any, ids: Any, router_weights: Any) -> dict[str, Callable[[], object]]:
        output = layer.forward(states, ids, router_weights)
        return {
            f"{name}, given output": lambda: layer.forward(states, ids, router_weights, output=output),
            f"{name}, new output": lambda: layer.forward(states, ids, router_weights),
        }

    contestants = calls("NumPy", *arrays) | calls("PyTorch", *map(torch.tensor, arrays))
    for name, seconds in alternate(contestants, 3 * arguments.rounds, 5000).items():
        print(f"{name:24}{seconds * 1e6:6.2f} µs")


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(statistics.mean(model(window, labels=window).loss.item() for window in windows[:, None]))


def reference_tokens(model: str) -> Any:
    text = "\n".join(topics[name] for name in ("objects", "naming", "exceptions", "class", "function", "import"))
    return transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids[0]


def rounding(arguments: argparse.Namespace) -> None:
    """What rounding the activations costs, beside what quantizing the weights does."""
    windows = reference_tokens(arguments.model).unfold(0, 512, 512)[: arguments.windows or 2]

    def predict(bits: int, precise: bool, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        options = {"quantize_bits": bits, "precise": precise}
        model = hostmoe.transformers.from_pretrained(arguments.model, dtype=dtype, offload_options=options)
        return torch.cat([model(window).logits[0].float().log_softmax(-1) for window in windows[:, None]])

    def report(name: str, changed: torch.Tensor, base: torch.Tensor) -> None:
        divergence = (base.exp() * (base - changed)).sum(-1).mean()
        same = (base.argmax(-1) == changed.argmax(-1)).float().mean()
        print(f"{name:36} KL divergence {divergence:.5f}, same best token {same:.1%}, over {len(base)} tokens")

    exact = predict(0, True)
    report("the rest of the model in bfloat16", predict(0, True, torch.bfloat16), exact)
    for bits in (8, 4):
        precise = predict(bits, True)
        report(f"weights in {bits} bits", precise, exact)
        report(f"rounded activations, at {bits} bits", predict(bits, False), precise)


def whole_model(arguments: argparse.Namespace) -> None:
    dtype = getattr(torch, arguments.dtype)
    load = functools.partial(hostmoe.transformers.from_pretrained, arguments.model, dtype=dtype)
    stock = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    models = {"hostmoe": load(), "hostmoe, 8 bits": load(quantize_bits=8)}
    tokens = reference_tokens(arguments.model)
    if arguments.windows:
        windows = tokens.unfold(0, 512, 512)[: arguments.windows]
        for name, model in ({"transformers": stock} | models).items():
            print(f"{name:36} perplexity {perplexity(model, windows):.4f} over {windows.numel()} tokens")
    models["hostmoe without share_cores"] = load(offload_options={"backend": hostmoe.Backend()})

    def decode(model: Any, implementation: str) -> None:
        model.set_experts_implementation(implementation)
        model.generate(tokens[None, :1], max_new_tokens=16, min_new_tokens=16, do_sample=False)

    contestants = {f"transformers, {name}": functools.partial(decode, stock, name) for name in BUILT_IN}
    contestants |= {name: functools.partial(decode, model, "hostmoe") for name, model in models.items()}
    for name, seconds in alternate(contestants, arguments.rounds).items():
        print(f"{name:36}{16 / seconds:6.2f} tokens a second")


def main() -> None:
    benchmarks = {"overhead": overhead, "model": whole_model, "rounding": rounding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the model")
    parser.add_argument("--windows", type=int, default=0, help="of 512 tokens of Python's reference, for perplexity")
    parser.add_argument("--busy", type=int, default=0, help="how many busy processes run meanwhile")
    arguments = parser.parse_args()
    for _ in range(arguments.busy):
        multiprocessing.Process(target=sum, args=(range(sys.maxsize),), daemon=True).start()
    with torch.inference_mode():
        benchmarks[arguments.benchmark](arguments)


if __name__ == "__main__":
    main()
