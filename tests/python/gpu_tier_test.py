"""The GPU tier under transformers, whose own functions for experts compute in the GPU's place."""

import copy
import math
from unittest import mock

import pytest
import simulated_gpu
import torch
from gpu_formats import GGUF_TYPES, SAFETENSORS, assert_tier_computes, write_blocks
from stand_in_gpu import MODES, StandInGpu, assert_worked, standing_in, work_of
from tiny_models import experts_of, tiny_model

import hostmoe.transformers
from hostmoe._gpu import device, kernels, start, trial
from hostmoe.transformers._gpu import ModuleKernel

NEW_TOKENS = 12
PROMPT = torch.randint(3, 60, (1, 70), generator=torch.Generator().manual_seed(1))
SETTINGS = {
    "qwen3_moe": {"num_local_experts": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "initializer_range": 0.2,
    },
    "gpt_oss": {"num_local_experts": 8},
    "nemotron_h": {"n_routed_experts": 8},
}


def generate(model, **options):
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    result = model.generate(PROMPT, **greedy, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences.tolist(), torch.stack(result.logits)


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], atol=1e-3, rtol=0)


def offloaded(family="qwen3_moe"):
    """Returns it with what it generated before."""
    model = tiny_model(family, **SETTINGS[family])
    expected = generate(model)
    hostmoe.transformers.offload(model, precise=True)
    return model, expected


def lines(caplog):
    return [record.message for record in caplog.records if "GPU" in record.message]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", SETTINGS)
def test_greedy_tokens_are_stocks(family, mode, caplog):
    model, expected = offloaded(family)
    assert len(set(expected[0][0][-NEW_TOKENS:])) > 3  # A model that repeats itself would show little.
    with standing_in(mode) as tiers:
        assert_same(generate(model), expected)
        assert_worked(mode, work_of(*tiers), NEW_TOKENS)
        assert work_of(*tiers)["decodes"] == [False]
    (line,) = lines(caplog)
    assert "streams experts to it for prompts of about 32 tokens" in line
    assert ("caches none" in line) == (mode != "cached")


@pytest.mark.parametrize("method", SAFETENSORS)
def test_published_formats_are_decoded_on_the_gpu(tmp_path, method):
    assert_tier_computes(tmp_path, method, silu_kernel(), decodes=method != "F32")


def silu_kernel():
    module = next(iter(experts_of(tiny_model("qwen3_moe")).values()))
    kernel = ModuleKernel(module)
    kernel.kept = module
    return kernel


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_gguf_blocks_are_decoded_on_the_gpu(tmp_path, kind):
    assert_tier_computes(tmp_path, kind, silu_kernel(), decodes=True)


def test_a_format_without_a_path_stays_on_the_cpu(tmp_path):
    path, _ = write_blocks(tmp_path, "Q2_K")
    layer, said = hostmoe.Backend().load(hostmoe.Checkpoint(path).experts(0)), []
    with standing_in("streamed"):
        offer = start.Offer(device.gpu_of(None), [(layer, silu_kernel())], 2, torch.float32, 1 << 30, False)
        assert start.start_tier(offer, said.append) is None
    assert said == ["hostmoe computes no experts on the GPU: q2_k has no path"]


def without_clamp(self, products):
    gate, up = products.chunk(2, -1)
    return gate * torch.sigmoid(self._module.alpha * gate) * (up + 1)


def test_a_kernel_that_misses_only_the_clamp_is_not_used(caplog):
    model = tiny_model("gpt_oss", swiglu_limit=7.0)
    expected = generate(model)
    hostmoe.transformers.offload(model, precise=True)
    errors, error_of = [], trial.Trial.error_of
    with (
        standing_in("cached"),
        mock.patch.object(ModuleKernel, "_apply_gate", without_clamp),
        mock.patch.object(trial.Trial, "error_of", lambda *given: errors.append(error_of(*given)) or errors[-1]),
    ):
        assert_same(generate(model), expected)
    assert errors[0] < 1e-4  # Inputs of the usual size do not show it.
    assert "no experts on the GPU: the runtime's kernel differs from the CPU by" in lines(caplog)[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"PROMPTS": "0"}, "streams no experts (HOSTMOE_GPU_PROMPTS=0), and caches 4 of 16"),
        ({"CACHE": "0"}, "or more, and caches none (HOSTMOE_GPU_CACHE=0)"),
        ({"CACHE": "1KB"}, "caches none (too few would fit)"),
        ({"PROMPTS": "0", "CACHE": "0"}, "no experts on the GPU: HOSTMOE_GPU_PROMPTS and HOSTMOE_GPU_CACHE are 0"),
    ],
)
def test_a_setting_turns_each_half_off(monkeypatch, caplog, settings, words):
    for name, value in settings.items():
        monkeypatch.setenv(f"HOSTMOE_GPU_{name}", value)
    model, expected = offloaded()
    with standing_in("cached") as tiers:
        assert_same(generate(model), expected)
        assert any(each.counters().streamed_experts for each in tiers) == ("PROMPTS" not in settings)
        assert any(each.counters().cache_hits for each in tiers) == ("CACHE" not in settings)
    assert words in lines(caplog)[0]


def out_of_memory(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_a_gpu_that_is_full_at_the_start_is_left_alone(caplog):
    model, expected = offloaded()
    with standing_in("cached"), mock.patch.object(StandInGpu, "allocate", out_of_memory):
        assert_same(generate(model), expected)
    assert lines(caplog) == ["hostmoe computes no experts on the GPU: CUDA out of memory"]


def test_a_gpu_that_fills_up_later_loses_no_request(caplog):
    model, expected = offloaded()
    calls, stock_kernel = iter(range(10**6)), ModuleKernel.__call__

    def kernel(*arguments):
        return (out_of_memory if next(calls) % 3 == 1 else stock_kernel)(*arguments)

    with standing_in("cached") as tiers:
        generate(model)
        with mock.patch.object(ModuleKernel, "__call__", kernel):
            assert_same(generate(model), expected)
        assert next(calls) > NEW_TOKENS
        streamed = tiers[0].counters().streamed_experts
        assert_same(generate(model), expected)
        assert tiers[0].counters().streamed_experts > streamed
    assert len(lines(caplog)) == 2
    assert "whenever the GPU has no memory" in lines(caplog)[1]


def test_a_failed_upload_loses_no_request(caplog):
    model, expected = offloaded()
    with standing_in("cached"):
        generate(model)
        with simulated_gpu.refusing_copies(longer_than=4096):
            assert_same(generate(model), expected)
    assert "gives the GPU no more work, since it has failed" in lines(caplog)[1]


def test_generate_gets_the_memory_back_if_it_runs_out(caplog):
    model, expected = offloaded()
    with standing_in("cached") as tiers:
        hook = model.lm_head.register_forward_hook(lambda *_: out_of_memory() if tiers[0].held_bytes else None)
        assert_same(generate(model), expected)
        assert "has given its GPU memory back" in lines(caplog)[1]
        hook.remove()
        model.lm_head.register_forward_hook(out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            generate(model)


def test_a_kernel_meets_a_size_before_a_capture_needs_it():
    """At these rates, launching the cache's kernel pays only in a graph."""
    (model, _), sizes, stock_kernel = offloaded(), [], ModuleKernel.__call__
    with standing_in("cached") as tiers, torch.no_grad():
        model(PROMPT[:, :1])
        for each in tiers[0].layers.values():
            tiers[0].core.set_rates(each.number, [1, 0, 0, 1, 0, 0, 100], 64)
            each.ways.clear()
        with mock.patch.object(
            ModuleKernel, "__call__", lambda *given: sizes.append(len(given[2])) or stock_kernel(*given)
        ):
            for tokens in (2, 2, 3, 60):
                model(PROMPT[:, :tokens])
    assert sizes == [2, 3]


def test_no_cache_is_held_that_one_token_could_not_use(caplog):
    model = tiny_model("qwen3_moe", num_local_experts=16, num_experts_per_tok=4)
    hostmoe.transformers.offload(model, quantize_bits=8)
    with standing_in("cached"), mock.patch.object(kernels, "MOST_DECODED_BYTES", 1):
        generate(model)
    assert "caches none" in lines(caplog)[0]


def test_a_copy_of_the_model_shares_the_tier():
    model, expected = offloaded()
    with standing_in("cached") as tiers:
        generate(model)
        twin = copy.deepcopy(model)
        assert_same(generate(twin), expected)
        assert len(tiers) == 1


def test_rates_are_measured_when_none_are_given(caplog):
    (model, _), gpu, results, try_layer = offloaded(), StandInGpu(), [], start.try_layer
    with (
        mock.patch.object(device, "gpu_of", return_value=gpu),
        mock.patch.object(start, "try_layer", lambda *given: results.append(try_layer(*given)) or results[-1]),
    ):
        model(PROMPT[:, :1])
    ((_, rates),) = results
    assert all(0 < seconds < math.inf for seconds in (*rates[:4], rates[-1]))
    assert len(lines(caplog)) == 1
