#!/usr/bin/env python3
"""Tokens a second in vLLM's CPU engine, with its own experts and with the plug-in, in alternation."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any

# By name: the number of requests, the tokens of each prompt, and the tokens that each generates.
WORKLOADS = {"decode, 1 request": (1, 1, 32), "decode, 8 requests": (8, 1, 16), "prefill, 512 tokens": (1, 512, 1)}
CONTESTANTS = {"vLLM": False, "hostmoe": True}

engine: Any = None  # Each contestant has a process, since the plug-in cannot be taken out again.


def start(model: str, plugged_in: bool) -> None:
    global engine
    os.environ.update(HOSTMOE_VLLM=str(int(plugged_in)), VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="ERROR")
    from vllm import LLM

    engine = LLM(
        model,
        dtype="bfloat16",
        enforce_eager=True,  # Inductor would compile for minutes.
        enable_prefix_caching=False,  # Every round has the same prompts.
        max_model_len=1024,
        kv_cache_memory_bytes=1 << 28,
    )
    held = engine.apply_model(lambda model: any(getattr(each, "host_layer", None) for each in methods_of(model)))[0]
    if held != plugged_in:
        raise RuntimeError("the plug-in did not take the experts: is hostmoe installed beside vLLM?")


def methods_of(model: Any) -> list[Any]:
    return [getattr(module, "quant_method", None) for module in model.modules()]


def tokens_a_second(requests: int, prompt_tokens: int, new_tokens: int) -> float:
    from vllm import SamplingParams

    # Routers spread real text over the experts differently from random tokens.
    text = engine.get_tokenizer().encode(topics["execmodel"])
    prompts = [{"prompt_token_ids": text[first : first + prompt_tokens]} for first in range(requests)]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    started = time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False)
    return requests * (prompt_tokens + new_tokens - 1) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy", type=int, default=0, help="how many busy processes run meanwhile")
    arguments = parser.parse_args()

    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in CONTESTANTS}
    for name, plugged_in in CONTESTANTS.items():
        processes[name].submit(start, arguments.model, plugged_in).result()
    for _ in range(arguments.busy):
        multiprocessing.Process(target=sum, args=(range(sys.maxsize),), daemon=True).start()
    print(f"{'Tokens a second: median (range)':32}" + "".join(f"{name:>26}" for name in processes))
    for title, workload in WORKLOADS.items():
        rounds = [
            [process.submit(tokens_a_second, *workload).result() for process in processes.values()]
            for _ in range(1 + arguments.rounds)
        ]
        speeds = zip(*rounds[1:], strict=True)  # The first round warms up.
        cells = (f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in speeds)
        print(f"{title:32}" + "".join(f"{cell:>26}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
