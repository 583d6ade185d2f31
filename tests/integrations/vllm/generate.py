"""Generates with each model of a JSON file in turn, in one process, and replaces the file with the results."""

import gc
import json
import os
import sys
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Even in eager mode, vLLM would compile its routers for minutes.

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

SMALL_ENGINE = {"dtype": "float32", "max_model_len": 128, "kv_cache_memory_bytes": 1 << 27, "enforce_eager": True}


def expert_bytes(model):
    """How many vLLM holds, and how many slots hostmoe has computed in each of its layers."""
    stacks = [
        module for module in model.modules() if hasattr(module, "expert_map_manager") and hasattr(module, "top_k")
    ]
    held = [getattr(stack.quant_method, "host_layer", None) for stack in stacks]
    return {
        "vllm_bytes": [stack.w13_weight.nbytes + stack.w2_weight.nbytes for stack in stacks],
        "hostmoe_slots": [sum(layer.expert_hits()) if layer else 0 for layer in held],
    }


def generate(model, prompts, tokens, options, gpu=None):
    if gpu is not None:
        sys.path.append(str(Path(__file__).parents[2] / "python"))
        from stand_in_gpu import standing_in, work_of
        from triton_on_cpu import interpret_kernels

        interpret_kernels()
        with standing_in(gpu) as tiers:
            return generate(model, prompts, tokens, options) | {"work": work_of(*tiers)}
    llm = LLM(model, **SMALL_ENGINE | options)
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    outputs = [each.outputs[0] for each in llm.generate(prompts, sampling, use_tqdm=False)]
    result = {
        "tokens": [list(output.token_ids) for output in outputs],
        "log_probabilities": [output.cumulative_logprob for output in outputs],
        "texts": [output.text for output in outputs],
        "imported": "hostmoe.vllm" in sys.modules,
    } | llm.apply_model(expert_bytes)[0]
    llm.llm_engine.engine_core.shutdown()
    del llm
    gc.collect()
    cleanup_dist_env_and_memory()
    return result


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_text(json.dumps({name: generate(**job) for name, job in json.loads(file.read_text()).items()}))
