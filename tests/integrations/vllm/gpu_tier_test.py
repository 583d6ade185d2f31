"""The GPU tier under vLLM, whose own Triton kernels compute in the GPU's place, in Triton's interpreter."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from gpu_formats import assert_tier_computes
from loading import Loaded, expected_mlp, random_states
from stand_in_gpu import StandInGpu, standing_in
from stream_order import StreamOrder
from support import error_of
from triton_on_cpu import interpret_kernels
from vllm.engine.arg_utils import EngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hostmoe._gpu.start import SCRATCH_BYTES
from hostmoe.vllm import _gpu, _method
from hostmoe.vllm._gpu_kernel import TritonKernel

GIB = 1 << 30


@pytest.fixture(autouse=True)
def interpreter():
    interpret_kernels()


@pytest.mark.parametrize(
    ("method", "decodes", "tolerance"),
    [
        ("F32", False, 1e-4),
        ("FP8", False, 0.08),
        ("FP8", True, 1e-4),
        ("FP8_PERCHANNEL", False, 0.08),
        ("RAWINT4", False, 1e-4),
        ("GPTQ_INT4", False, 1e-4),
        ("INT4_ZERO_POINTS", False, 1e-4),
        ("INT8", False, 1e-4),
        ("MXFP4", True, 1e-4),
        ("NVFP4", True, 1e-4),
        ("Q4_K", True, 1e-4),
    ],
)
def test_formats_reach_the_kernel_that_is_made_for_them(tiny, tmp_path, method, decodes, tolerance):
    """The FP8 kernels round the activations, so a precise layer does without them."""
    kernel = TritonKernel(Loaded(tiny["qwen3_moe"][0]).stack(0).moe_config)
    assert_tier_computes(tmp_path, method, kernel, decodes=decodes, tolerance=tolerance, precise=tolerance < 0.01)


def start_worker(loaded, available=8 * GIB, context=GIB):
    """Returns the worker, and what it leaves for the KV cache."""
    layer = SimpleNamespace(max_memory_usage_bytes=lambda config: context)
    worker = WorkerWrapperBase()
    worker.worker = mock.Mock(["device", "execute_model"], vllm_config=loaded.config)
    worker.worker.determine_available_memory = lambda: available
    worker.worker.get_kv_cache_spec = lambda: {"attention": layer}
    worker._apply_mm_cache = lambda step: None
    loaded.config.cache_config.kv_cache_memory_bytes = None
    return worker, worker.determine_available_memory()


def test_gpt_oss_has_its_biases_and_its_clamp(tiny):
    folder, reference = tiny["gpt_oss"]
    loaded = Loaded(folder)
    with standing_in("cached") as tiers:
        start_worker(loaded)
        for tokens in (50, 1, 2):
            states = 3 * random_states(tokens)
            assert error_of(loaded.mlp(0, states), expected_mlp(reference, 0, states).numpy()) < 1e-2
        assert tiers[0].counters().streamed_experts > 0
        assert tiers[0].counters().cache_hits > 0


def test_the_context_keeps_its_memory(tiny):
    loaded = Loaded(tiny["qwen3_moe"][0])
    with standing_in("cached") as tiers:
        _, left = start_worker(loaded)
        assert left == 8 * GIB - tiers[0].held_bytes - SCRATCH_BYTES
        for spare in (1 << 20, 300_000, 0, -GIB):
            worker, left = start_worker(loaded, available=GIB + spare)
            assert left >= min(GIB, GIB + spare)
            assert (worker.hostmoe_tier is None) == (spare <= 0)


@pytest.mark.parametrize(("spare", "starts"), [(4 * GIB, False), (5 * GIB, True)])
def test_a_cache_that_vllm_sizes_after_its_captures_keeps_room_for_them(tiny, spare, starts):
    """The stand-in's activations take 2 GiB."""
    loaded = Loaded(tiny["qwen3_moe"][0])
    vars(loaded.config.cache_config)["enable_extensible_kv_cache"] = True
    with standing_in("cached"):
        worker, _ = start_worker(loaded, available=GIB + spare)
    assert (worker.hostmoe_tier is not None) == starts


@pytest.mark.parametrize(
    ("given", "largest"),
    [
        ({}, 256),
        ({"max_cudagraph_capture_size": 64}, 64),
        ({"compilation_config": {"cudagraph_capture_sizes": [8]}}, None),
    ],
)
def test_long_prompts_get_no_graph_unless_the_user_asks(tiny, monkeypatch, given, largest):
    arguments = EngineArgs(model=str(tiny["qwen3_moe"][0]), **given)
    monkeypatch.setattr(_gpu, "current_platform", mock.Mock())
    _gpu.limit_graphs(arguments)
    assert arguments.max_cudagraph_capture_size == largest


@pytest.mark.parametrize(("memory", "prompts", "tokens"), [(24, "1", 8192), (16, "1", 2048), (24, "0", 2048)])
def test_chunks_grow_for_streaming(tiny, monkeypatch, memory, prompts, tokens):
    Loaded(tiny["qwen3_moe"][0])
    monkeypatch.setenv("HOSTMOE_GPU_PROMPTS", prompts)
    monkeypatch.setattr(_gpu, "current_platform", mock.Mock(get_device_total_memory=lambda: memory * GIB))
    assert EngineArgs.get_batch_defaults(1)[0][UsageContext.OPENAI_API_SERVER] == tokens


class OrderedGpu(StandInGpu):
    def __init__(self, order):
        super().__init__()
        self._stream = order.stream


def plain_kernel(self, bank, states, frames, weights):
    """The interpreter would run at once, so in a stream's order a few operators take its place."""
    known = frames.clamp(max=bank.frames - 1)
    gate, up = (bank.gate_up.codes[known] * states[:, None, None]).sum(-1).chunk(2, -1)
    rows = (bank.down.codes[known] * (torch.nn.functional.silu(gate) * up)[:, :, None]).sum(-1)
    return (rows * (weights * (frames < bank.frames))[..., None]).sum(1)


def test_a_replayed_graph_follows_a_cache_that_changes_at_every_step(tiny, monkeypatch):
    folder, reference = tiny["deepseek_v3"]
    loaded, order = Loaded(folder), StreamOrder()
    monkeypatch.setattr(TritonKernel, "__call__", plain_kernel)
    monkeypatch.setattr(_method, "stream_of", lambda states: order.stream)

    def step():
        with loaded.running(), order:
            return loaded.layers[2].mlp(loaded.layers[1].mlp(states))

    with standing_in("cached", lambda: OrderedGpu(order)) as tiers:
        worker, _ = start_worker(loaded)
        states = order.upload(random_states(4))
        with mock.patch.object(tiers[0], "_step"):  # Its feigned demand would become part of the stream's work.
            step()
        order.stream.synchronize()
        output, replay = order.stream.capture(step)
        worker.worker.execute_model = lambda scheduled: replay()
        for seed in range(12):
            states.copy_(random_states(4, seed))
            worker.execute_model(None)
            expected = expected_mlp(reference, 2, expected_mlp(reference, 1, states))
            assert error_of(output, expected.numpy()) < 1e-2
        assert tiers[0].core.switches == 11
    assert order.failures == []
