"""vLLM's own MoE blocks, with their routers, shared experts and scaling, on a stream of the simulated driver."""

from types import SimpleNamespace

import pytest
import torch
from loading import Loaded, expected_mlp, random_states
from simulated_gpu import pinned_bytes
from stream_order import StreamOrder
from support import error_of
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

import hostmoe
from hostmoe._runtimes import StreamFailures
from hostmoe.vllm import _method, _steps

TOLERANCE = 1e-2  # Without `precise`, CPUs with BF16 instructions round the inputs of each product.


@pytest.fixture(scope="module", params=["qwen3_moe", "deepseek_v3"])
def models(request, tiny):
    folder, reference = tiny[request.param]
    return Loaded(folder), reference


@pytest.fixture
def gpu(monkeypatch):
    order = StreamOrder()
    # PyTorch cannot make CUDA tensors on this driver, so the plug-in is told the stream of its pinned ones.
    monkeypatch.setattr(_method, "stream_of", lambda states: order.stream)
    yield order
    order.stream.synchronize()
    assert order.failures == []


def moe_layers(loaded):
    return [number for number, layer in enumerate(loaded.layers) if hasattr(layer.mlp, "experts")]


def step(loaded, gpu, states, **context):
    """All MoE blocks in a row, so that each must wait for the one before."""
    with loaded.running(**context), gpu:
        for number in moe_layers(loaded):
            states = loaded.layers[number].mlp(states)
    return states


def expected_step(loaded, reference, states):
    for number in moe_layers(loaded):
        states = expected_mlp(reference, number, states)
    return states


def test_eager_calls_run_in_stream_order(models, gpu):
    loaded, reference = models
    states = random_states(5)
    step(loaded, gpu, gpu.upload(states * 0))  # The first call of a size may wait for the stream.
    gpu.stream.synchronize()
    with gpu.stream.held():
        output = step(loaded, gpu, gpu.upload(states))
        assert not output.any()
    assert error_of(output, expected_step(loaded, reference, states).numpy()) < TOLERANCE


def test_graphs_of_several_sizes_replay_in_any_order(models, gpu):
    loaded, reference = models
    graphs, pinned = {}, set()
    for tokens in (16, 4, 1):  # vLLM captures the largest first, each after a run that warms up.
        states = gpu.upload(random_states(tokens))
        step(loaded, gpu, states)
        gpu.stream.synchronize()
        graphs[tokens] = states, *gpu.stream.capture(lambda states=states: step(loaded, gpu, states))
        pinned.add(pinned_bytes())
    assert len(pinned) == 1  # The later graphs share the staging of the first.
    for seed, tokens in enumerate((1, 16, 4, 1), start=1):
        states, output, replay = graphs[tokens]
        states.copy_(random_states(tokens, seed))
        replay()
        assert error_of(output, expected_step(loaded, reference, states).numpy()) < TOLERANCE


def test_replays_have_their_experts_guessed_with_no_option_set(models, gpu):
    loaded, _ = models
    states, layer = gpu.upload(random_states(1)), loaded.stack(1).quant_method.host_layer
    step(loaded, gpu, states)
    gpu.stream.synchronize()
    _, replay = gpu.stream.capture(lambda: step(loaded, gpu, states))
    for _ in range(5000):
        replay()
        if any(loaded.stack(n).quant_method.host_layer.counters().look_ahead_hits for n in moe_layers(loaded)):
            return
    pytest.fail(str(layer.counters()))


def test_padding_reads_no_expert_and_harms_no_token(models, gpu):
    loaded, reference = models
    states, padding = gpu.upload(random_states(8)), gpu.upload(torch.ones(8, dtype=torch.bool))
    step(loaded, gpu, states, is_padding=padding)
    gpu.stream.synchronize()
    output, replay = gpu.stream.capture(lambda: step(loaded, gpu, states, is_padding=padding))

    layer = loaded.stack(1).quant_method.host_layer
    slots_before = sum(layer.expert_hits())
    padding[:5], states[5:] = False, torch.nan
    replay()
    assert sum(layer.expert_hits()) - slots_before == 5 * loaded.stack(1).top_k
    assert error_of(output[:5], expected_step(loaded, reference, states[:5]).numpy()) < TOLERANCE


def test_shared_experts_run_while_the_cpu_computes(tiny, gpu):
    loaded = Loaded(tiny["deepseek_v3"][0])
    method, events = loaded.stack(1).quant_method, []
    host_layer = method.host_layer

    class Watched:
        def __getattr__(self, name):
            events.append(name)
            return getattr(host_layer, name)

    method.host_layer = Watched()
    loaded.layers[1].mlp.shared_experts.register_forward_hook(lambda *_: events.append("shared experts"))
    step(loaded, gpu, gpu.upload(random_states(3)))
    assert events == ["enqueue", "shared experts", "join"]


@pytest.mark.parametrize("next_step_begins", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_replay_gives_no_tokens(tiny, gpu, monkeypatch, is_async, next_step_begins):
    """The next step's first call takes the backend's error, and may come before this step's tokens are fetched."""
    monkeypatch.setattr(_steps, "failures", StreamFailures())
    loaded = Loaded(tiny["qwen3_moe"][0])
    inputs = [gpu.upload(each) for each in (random_states(2), torch.ones(2, 2), torch.ones(2, 2, dtype=torch.int32))]

    def call():
        with loaded.running(), gpu:
            return loaded.stack(1).quant_method.apply(loaded.stack(1), *inputs, None, None)

    def finish():
        replay()
        if next_step_begins and output.isnan().all():
            with pytest.raises(hostmoe.Error, match="99"):
                call()
        return "tokens"

    class Pending(AsyncModelRunnerOutput):
        get_output = get_kv_connector_output = staticmethod(finish)

    def tokens():
        result = worker.sample_tokens(None)
        return result.get_output() if is_async else result

    call()
    gpu.stream.synchronize()
    output, replay = gpu.stream.capture(call)
    worker = WorkerWrapperBase()
    worker.worker = SimpleNamespace(sample_tokens=lambda grammar: Pending() if is_async else finish())
    assert tokens() == "tokens"
    inputs[2].fill_(99)
    with pytest.raises(hostmoe.Error, match="99"):
        tokens()
