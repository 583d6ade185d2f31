"""The GPU tier's formats on SGLang's Triton kernels, in the interpreter, and its changes to SGLang's settings."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from gpu_formats import assert_tier_computes
from sglang.srt.runtime_context import SpawnRanks, get_schedule, publish
from triton_on_cpu import interpret_kernels

from hostmoe import Activation
from hostmoe.sglang import _arguments, _gpu
from hostmoe.sglang._gpu_kernel import TritonKernel


@pytest.fixture(scope="module", autouse=True)
def scheduler(resolved, models):
    with mock.patch.dict(os.environ):
        publish(resolved(models["qwen3_moe"]), role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    interpret_kernels()


@pytest.mark.parametrize(
    ("method", "decodes", "tolerance"),
    [
        ("F16", False, 3e-3),
        ("FP8", False, 0.08),
        ("FP8", True, 3e-3),
        ("FP8_PERCHANNEL", False, 0.08),
        ("RAWINT4", False, 3e-3),
        ("GPTQ_INT4", False, 3e-3),
        ("INT4_ZERO_POINTS", False, 3e-3),
        ("INT8", False, 3e-3),
        ("MXFP4", True, 3e-3),
        ("NVFP4", True, 3e-3),
        ("Q4_K", True, 3e-3),
    ],
)
def test_formats_reach_the_kernel_that_is_made_for_them(tmp_path, method, decodes, tolerance):
    """The FP8 kernels round the activations, so a precise layer does without them."""
    assert_tier_computes(
        tmp_path,
        method,
        TritonKernel(),
        decodes=decodes,
        dtype=torch.float16,
        tolerance=tolerance,
        precise=tolerance < 0.01,
    )


@pytest.mark.parametrize(
    "activation", [Activation("swiglu_oai", limit=2), Activation("swiglu_capped", limit=2)], ids=repr
)
def test_clamps_reach_the_kernel(tmp_path, activation):
    options = {"dtype": torch.float16, "tolerance": 3e-3, "activation": activation}
    assert_tier_computes(tmp_path, "F16", TritonKernel(), decodes=False, **options)


@pytest.mark.parametrize(("asked", "tokens"), [(None, 5000), (700, 700), (10**6, 65536)])
def test_the_context_keeps_its_memory(monkeypatch, asked, tokens):
    """A token takes a MiB here, and there are 64 GiB."""
    pools = SimpleNamespace(calculate_pool_sizes=lambda size, page: SimpleNamespace(max_total_num_tokens=size >> 20))
    monkeypatch.setattr(_gpu, "create_memory_pool_configurator", lambda configurator: pools)
    configurator = SimpleNamespace(model_config=SimpleNamespace(context_len=4999))
    with get_schedule().override(max_total_tokens=asked):
        assert _gpu.context_bytes(configurator, 64 << 30) == tokens << 20


@pytest.mark.parametrize(
    ("device", "chunk", "prompts", "expected"),
    [
        ("cuda", 4096, "1", 8192),
        ("cuda", 2048, "1", 4096),
        ("cuda", -1, "1", None),
        ("cuda", 4096, "0", None),
        ("cpu", 4096, "1", None),
    ],
)
def test_chunks_grow_for_streaming(monkeypatch, device, chunk, prompts, expected):
    monkeypatch.setenv("HOSTMOE_GPU_PROMPTS", prompts)
    changes = mock.Mock()
    changes.settings.configure_mock(
        device=device,
        chunked_prefill_size=chunk,
        kt_max_deferred_experts_per_token=0,
        enable_deterministic_inference=False,
        **{"cuda_graph_config.prefill.backend": "disabled"},
    )
    _arguments.enlarge_chunks(changes)
    assert changes.set.call_args_list == ([mock.call("chunked_prefill_size", expected)] if expected else [])
