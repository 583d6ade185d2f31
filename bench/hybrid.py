#!/usr/bin/env python3
"""Times a whole model in transformers with attention on a GPU, and its experts on the GPU, on the CPU or in hostmoe.

The model has Qwen3-30B-A3B's layers and random weights, so this needs no download.
"""

import argparse
import copy
import functools
import os
import statistics
import time
from typing import Any

import torch
import transformers

import hostmoe.transformers
from hostmoe._runtimes import start_backend


def random_model(layers: int) -> Any:
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        head_dim=128,
        norm_topk_prob=True,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_hostmoe(
    original: Any, quantize_bits: int, look_ahead: bool | None = None, prompts: bool = False, cache: int = 0
) -> Any:
    """The GPU tier reads its settings at the model's first call."""
    model = copy.deepcopy(original)
    backend = (
        None if look_ahead is None else start_backend(1, fewest_workers=2, share_cores=True, look_ahead=look_ahead)
    )
    hostmoe.transformers.offload(model, backend=backend, quantize_bits=quantize_bits)
    os.environ.update(HOSTMOE_GPU_PROMPTS=str(int(prompts)), HOSTMOE_GPU_CACHE=f"{cache}B" if cache else "0")
    model(torch.ones(1, 1, dtype=torch.long, device=model.device))
    return model


def with_the_hook(original: Any) -> Any:
    model = copy.deepcopy(original)
    model.set_experts_implementation("hostmoe")
    return model


def with_experts_on_cpu(original: Any) -> Any:
    """This is transformers' own code on the CPU. With `device_map`, it would upload all experts for each token."""
    model = copy.deepcopy(original)
    for layer in model.model.layers:
        experts = layer.mlp.experts.cpu()
        experts.register_forward_pre_hook(lambda module, inputs: tuple(each.cpu() for each in inputs))
        experts.register_forward_hook(lambda module, inputs, output: output.cuda())
    return model


def cpu_contestants(original: Any) -> dict[str, Any]:
    return {
        "experts on the CPU, in transformers": with_experts_on_cpu(original),
        "hostmoe's hook, in place": with_the_hook(original),
        "hostmoe": with_hostmoe(original, 0),
        "hostmoe, 8 bits": with_hostmoe(original, 8),
        "hostmoe, 4 bits": with_hostmoe(original, 4),
        "hostmoe, 4 bits, no reading ahead": with_hostmoe(original, 4, look_ahead=False),
    }


def tier_contestants(original: Any) -> dict[str, Any]:
    quarter = sum(each.nbytes for name, each in original.named_parameters() if ".experts." in name) // 4
    return {
        "all on the CPU": with_hostmoe(original, 0),
        "streaming": with_hostmoe(original, 0, prompts=True),
        "streaming, a quarter cached": with_hostmoe(original, 0, prompts=True, cache=quarter),
        "all on the CPU, 4 bits": with_hostmoe(original, 4),
        "streaming, 4 bits": with_hostmoe(original, 4, prompts=True),
    }


def agreement(model: Any, original: Any, prompt: torch.Tensor) -> float:
    """The share of the prompt's last places at which both choose the same next token. Random weights have near ties."""
    ours, stock = (each(prompt, logits_to_keep=256).logits.argmax(-1) for each in (model, original))
    return float((ours == stock).float().mean())


def run(model: Any, prompt: torch.Tensor, steps: int) -> tuple[float, float]:
    """Returns the tokens a second for the prompt and for decoding. Each step waits for its token, as a server does."""
    start = time.perf_counter()
    output = model(prompt, logits_to_keep=1)
    output.logits.argmax().item()
    middle = time.perf_counter()
    for token in prompt[0, :steps]:  # Random weights would repeat one token, whose experts would stay in the cache.
        output = model(token[None, None], past_key_values=output.past_key_values)
        output.logits.argmax().item()
    return prompt.numel() / (middle - start), steps / (time.perf_counter() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12, help="of 1.2 GB each; the real model has 48")
    parser.add_argument("--prompt", type=int, default=512, help="tokens")
    parser.add_argument("--steps", type=int, default=32, help="of decoding")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--gpu-tier", action="store_true", help="compares streaming and the cache with either side alone"
    )
    arguments = parser.parse_args()

    torch.manual_seed(0)
    original = random_model(arguments.layers)
    models = {"all on the GPU": original} | (tier_contestants if arguments.gpu_tier else cpu_contestants)(original)
    prompt = torch.randint(original.config.vocab_size, (1, arguments.prompt), device=original.device)
    timed = functools.partial(run, prompt=prompt, steps=arguments.steps)
    rounds = [{name: timed(model) for name, model in models.items()} for _ in range(arguments.rounds + 1)][1:]

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'tokens a second':36}{'prompt':>9}{'decoding':>10}{'same tokens':>13}")
    for name, model in models.items():
        prompt_rate, decode_rate = (statistics.median(each[name][part] for each in rounds) for part in (0, 1))
        print(f"{name:36}{prompt_rate:9.0f}{decode_rate:10.1f}{agreement(model, original, prompt):13.0%}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
