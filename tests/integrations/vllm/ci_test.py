"""The one test of vLLM that every CI run has time for."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from copies import copy_of, int8_copy, rewrite
from engine import run_jobs, tiny_job
from transformers import AutoModelForCausalLM

TOKENS = 8


def prompts_without_near_ties(folder):
    """Rounding the activations must decide no token, and a random model's two best are often close."""
    prompts = torch.randint(3, 60, (512, 6), generator=torch.Generator().manual_seed(0))
    greedy = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
    model = AutoModelForCausalLM.from_pretrained(folder)
    steps = model.generate(prompts, **greedy, output_logits=True, return_dict_in_generate=True).logits
    best, second = torch.stack(steps).topk(2).values.unbind(-1)
    return prompts[(best - second).amin(0).topk(4).indices].tolist()


def test_quantized_experts_give_stocks_greedy_tokens(tiny, tmp_path):
    """Stock gets the same weights as floats, since its own kernels for them depend on the CPU."""
    folder, quantized = tiny["qwen3_moe"][0], tmp_path / "quantized"
    values = int8_copy(folder, quantized, r"\.experts\.", ["lm_head", "re:.*mlp.gate$", "re:.*self_attn.*"])
    floats = rewrite(copy_of(folder, tmp_path / "floats"), lambda tensors: tensors | values)
    prompts = prompts_without_near_ties(floats)
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(run_jobs, model.with_suffix(".json"), {"tiny": tiny_job(model, TOKENS, prompts)}, **settings)
            for model, settings in ((floats, {}), (quantized, {"HOSTMOE_VLLM": "1"}))
        ]
    stock, ours = (run.result()["tiny"] for run in runs)
    assert len(np.unique(stock["tokens"])) > TOKENS  # A model that repeats itself would show little.
    assert not stock["imported"]
    assert not any(ours["vllm_bytes"])
    assert min(ours["hostmoe_slots"]) > 0
    assert ours["tokens"] == stock["tokens"]
    np.testing.assert_allclose(ours["log_probabilities"], stock["log_probabilities"], atol=0.05)
