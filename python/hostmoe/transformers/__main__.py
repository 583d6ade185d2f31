#!/usr/bin/env python3
"""Generates text with a Mixture-of-Experts model whose experts run on hostmoe."""

import argparse
import sys
import time

import torch
from transformers import AutoTokenizer, TextStreamer

import hostmoe.transformers


def main() -> None:
    parser = argparse.ArgumentParser("python -m hostmoe.transformers", description=__doc__)
    parser.add_argument(
        "model", help="a name on the hub, such as ibm-granite/granite-3.1-1b-a400m-instruct, or a folder"
    )
    parser.add_argument("prompt", nargs="?", default="Explain in two sentences why the sky is blue.")
    parser.add_argument("--experts", metavar="GGUF", help="take the experts from this file")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantize float experts")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="for all but experts")
    arguments = parser.parse_args()

    try:
        model = hostmoe.transformers.from_pretrained(arguments.model, arguments.experts, quantize_bits=arguments.bits)
    except (hostmoe.Error, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    model.to(arguments.device)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(
        **inputs.to(model.device), max_new_tokens=arguments.tokens, do_sample=False, streamer=streamer
    )
    tokens = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"{tokens} tokens in {time.perf_counter() - start:.1f} s, the prompt included", file=sys.stderr)


if __name__ == "__main__":
    main()
