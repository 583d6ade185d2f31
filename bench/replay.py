#!/usr/bin/env python3
"""Replays a model's real hidden states through its layers, with a gap before each call, to time reading ahead.

transformers reads TEXT once, and each of its tokens is then decoded again, with the experts alone.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import hostmoe
from hostmoe.transformers._weights import is_experts_module

Call = tuple[Any, Any, Any]


def record(model_name: str, text: str, tokens: int) -> list[list[Call]]:
    """For each token, the arguments of each layer's experts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    layers: list[list[Any]] = []
    for module in filter(is_experts_module, model.modules()):
        module.register_forward_pre_hook(lambda _, given: layers.append([each.numpy().copy() for each in given]))
    ids = transformers.AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids[:, :tokens]
    with torch.no_grad():
        model(ids, logits_to_keep=1)
    return [
        [(states[[t]], chosen[[t]], weights[[t]]) for states, chosen, weights in layers] for t in range(ids.numel())
    ]


def decode(layers: list[hostmoe.Layer], calls: list[Call], gap: float, output: Any) -> float:
    """Returns the seconds of a token beyond its gaps. Whatever guessing delays the caller by is among them."""
    start = time.perf_counter()
    for layer, call in zip(layers, calls, strict=True):
        end = time.perf_counter() + gap
        while time.perf_counter() < end:
            pass
        layer.forward(*call, output=output)
    return time.perf_counter() - start - gap * len(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--checkpoint", help="takes the experts from this file instead")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--gap", type=float, default=300, help="in microseconds")
    parser.add_argument("--threads", type=int, default=0)
    arguments = parser.parse_args()

    tokens = record(arguments.model, arguments.text.read_text(), arguments.tokens)
    checkpoint = hostmoe.Checkpoint(arguments.checkpoint or arguments.model)
    backends = {
        name: hostmoe.Backend(threads=arguments.threads, look_ahead=setting)
        for name, setting in {"off": False, "default": None, "on": True}.items()
    }
    models = {name: [each.load(checkpoint.experts(i)) for i in checkpoint.layers] for name, each in backends.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    output = np.empty_like(tokens[0][0][0])
    turn = 32
    for first in range(0, len(tokens), turn):
        for name, layers in models.items():
            time.sleep(0.01)  # The other backend's workers fall asleep.
            seconds[name] += [decode(layers, calls, arguments.gap / 1e6, output) for calls in tokens[first:][:turn]]

    top_k, plain = tokens[0][0][1].size, seconds["off"]
    print(f"{'':8}{'us a call':>10}{'gain':>7}{'recall':>8}{'after the first layer':>23}{'calls read ahead':>18}")
    for name, layers in models.items():
        gain = statistics.median(off / own for off, own in zip(plain, seconds[name], strict=True))
        total, later = backends[name].counters(), [layer.counters() for layer in layers[1:]]
        later_recall = sum(each.look_ahead_hits for each in later) / (top_k * sum(each.calls for each in later))
        print(
            f"{name:8}{statistics.median(seconds[name]) / len(layers) * 1e6:10.1f}{gain:7.2f}"
            f"{total.look_ahead_hits / (top_k * total.calls):8.1%}{later_recall:23.1%}"
            f"{total.look_ahead_calls / total.calls:18.1%}"
        )


if __name__ == "__main__":
    main()
