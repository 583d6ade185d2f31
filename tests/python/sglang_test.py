"""KTMoEWrapper in the order of calls that SGLang makes, over the simulated driver."""

import gc
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from published import METHODS, spread, write_checkpoint
from simulated_gpu import Stream, pinned, pinned_bytes
from support import (
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    TOP_K,
    error_of,
    held_bytes,
    random_call,
    random_weights,
    reference,
    run_program,
    write_gguf,
)

import hostmoe
from hostmoe.sglang import KTMoEWrapper, generate_gpu_experts_masks

LAYERS = {layer: random_weights(layer) for layer in (1, 2)}
IDENTITY = torch.arange(EXPERTS)


@pytest.fixture
def folder(tmp_path):
    hostmoe.sglang._wrapper.shared_backend.cache_clear()
    write_checkpoint(tmp_path, "F32", LAYERS)
    return tmp_path


def wrapper_of(folder, **changes):
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE}
    threads = {"cpuinfer_threads": 2, "threadpool_count": 2, "chunked_prefill_size": 4096}
    keywords = {"layer_idx": 1, "num_experts_per_tok": TOP_K, "weight_path": str(folder), "method": "BF16"}
    wrapper = KTMoEWrapper(**sizes | threads | keywords | changes)
    wrapper.gpu_experts_mask = pinned(wrapper.gpu_experts_mask)  # as it is with a GPU
    return wrapper


def run(wrapper, call, stream=None):
    stream = stream or Stream()
    output = wrapper.forward(*map(pinned, call), stream.cuda_stream)
    stream.synchronize()
    return output


def test_upstream_eagerly_and_in_a_graph(folder):
    wrapper = wrapper_of(folder, num_gpu_experts=2, max_deferred_experts_per_token=0)
    wrapper.load_weights(IDENTITY)
    stream, inputs = Stream(), [pinned(values) for values in random_call()]
    masked = pinned(torch.full_like(inputs[1], -1))

    def step():
        wrapper.submit_forward(*inputs, stream.cuda_stream)
        stream.copy(inputs[1], masked)  # SGLang masks the ids in place for the GPU's experts
        return wrapper.sync_forward(inputs[0], stream.cuda_stream)

    def refill(seed):
        states, ids, weights = call = random_call(seed=seed)
        for tensor, values in zip(inputs, call, strict=True):
            tensor.copy_(torch.from_numpy(values))
        return reference(LAYERS[1], states, ids, weights * (ids >= 2))

    run(wrapper, random_call(), stream)
    expected = refill(1)
    with stream.held():
        output = step()
    assert error_of(output, expected) < 1e-5

    KTMoEWrapper.set_capture_batch_sizes([1, 2])
    assert KTMoEWrapper.get_capture_batch_sizes() == [1, 2]
    output, replay = stream.capture(step)
    for seed in range(2, 6):
        expected = refill(seed)
        replay()
        assert error_of(output, expected) < 1e-5


def test_a_graph_for_each_layer_pins_no_more_than_one(folder):
    """SGLang cuts a prefill into such graphs, for each of some fifty sizes."""
    wrappers = [wrapper_of(folder, layer_idx=layer) for layer in LAYERS]
    for wrapper in wrappers:
        wrapper.load_weights(IDENTITY)
    stream, inputs, graphs, held = Stream(), [pinned(values) for values in random_call()], [], set()
    gc.collect()  # An earlier test's backend must not give back its memory meanwhile.
    for wrapper in wrappers * 3:
        graphs.append((wrapper.layer_idx, *stream.capture(partial(wrapper.forward, *inputs, stream.cuda_stream))))
        held.add(pinned_bytes())
    assert len(held) == 1
    for layer, output, replay in graphs:
        replay()
        assert error_of(output, reference(LAYERS[layer], *random_call())) < 1e-5


def test_the_forks_mask_can_change_under_a_graph(folder):
    mask = IDENTITY % 2 == 0
    wrapper = wrapper_of(folder, gpu_experts_mask=mask, numa_nodes=None, swiglu_limit=0.0, swiglu_alpha=0.0)
    wrapper.load_weights(IDENTITY)
    stream, (states, ids, weights) = Stream(), random_call(9)
    inputs = [pinned(values) for values in (states, ids, weights)]
    output, replay = stream.capture(lambda: wrapper.forward(*inputs, stream.cuda_stream))
    for on_cpu in (1, 0):
        replay()
        assert error_of(output, reference(LAYERS[1], states, ids, weights * (ids % 2 == on_cpu))) < 1e-5
        wrapper.gpu_experts_mask.copy_(~mask)


def test_physical_experts_may_repeat_logical_ones(folder):
    logical = np.array([4, 2, 0, 5, 1, 3, 4, 0])
    wrapper = wrapper_of(folder, num_experts=8, num_gpu_experts=1)
    wrapper.load_weights(torch.from_numpy(logical))
    states, ids, weights = call = random_call(30, experts=8)
    assert error_of(run(wrapper, call), reference(LAYERS[1], states, logical[ids], weights * (ids > 0))) < 1e-5


class FakeTorchStream(Stream):
    """PyTorch cannot make a stream on the simulated driver. In place of a wait between two, the host waits."""

    def __init__(self, handle=None, device=None):
        super().__init__()
        if isinstance(handle, int):
            self.handle.value = self.cuda_stream = handle

    def wait_stream(self, other):
        other.synchronize()


@pytest.fixture
def made_current(monkeypatch):
    """Lists the streams that have been made PyTorch's current one."""
    streams = []

    @contextmanager
    def make_current(stream):
        streams.append(stream.cuda_stream)
        yield

    for name, fake in (("Stream", FakeTorchStream), ("ExternalStream", FakeTorchStream), ("stream", make_current)):
        monkeypatch.setattr(torch.cuda, name, fake)
    return streams


def test_stream_0_is_the_default_one(monkeypatch):
    """ExternalStream(0) would be a new stream, which nothing orders."""
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: f"the default of {device}")
    assert hostmoe.sglang._deferral.torch_stream(0, torch.device("cuda:1")) == "the default of cuda:1"


@pytest.mark.parametrize("caller", ["upstream", "fork"])
def test_deferred_experts_join_the_next_layer(folder, made_current, caller):
    """The fork has a stream for each layer. The last layer is told to defer too, as in a model with a text_config."""
    keywords = {"gpu_experts_mask": IDENTITY < 0} if caller == "fork" else {}
    first, last = (wrapper_of(folder, layer_idx=n, max_deferred_experts_per_token=1, **keywords) for n in (1, 2))
    first.load_weights(IDENTITY)
    last.load_weights(IDENTITY)
    stream, (states, ids, weights) = Stream(), random_call()
    is_top = weights == weights.max(1, keepdims=True)
    now, later = (reference(LAYERS[1], states, ids, weights * part) for part in (is_top, ~is_top))
    assert error_of(run(first, random_call(), stream), now) < 1e-5
    next_call = random_call(seed=1)
    if caller == "fork":
        stream = Stream()
    else:
        with pytest.raises(hostmoe.Error, match="on another stream"):
            run(last, next_call)
    assert error_of(run(last, next_call, stream), reference(LAYERS[2], *next_call) + later) < 1e-5
    assert len(set(made_current)) == (caller == "fork")


def test_a_core_is_left_to_each_scheduler(folder, monkeypatch):
    monkeypatch.delenv("HOSTMOE_THREADS", raising=False)
    with hostmoe.Backend() as on_all_cores:
        cores = len(on_all_cores.info().cpus)
    assert len(wrapper_of(folder, cpuinfer_threads=None)._backend.info().cpus) == max(cores - 1, 1)
    assert len(wrapper_of(folder, cpuinfer_threads=cores)._backend.info().cpus) == cores


def write_expert(wrapper, expert, buffers):
    """`buffers` has the fork's four, each [GPUs, ...]."""
    addresses = [[each.data_ptr() for each in buffer] for buffer in buffers]
    wrapper.submit_write_weight_scale_to_buffer(len(buffers[0]), expert, *addresses)
    wrapper.sync_write_weight_scale_to_buffer()


@pytest.mark.parametrize(("gpus", "layout"), [(1, "packed"), (2, "packed"), (2, "in_place"), (2, "widened")])
def test_the_fork_gets_each_gpus_share_of_an_expert(tmp_path, monkeypatch, gpus, layout):
    """kt_kernel_test.py compares the bytes with kt-kernel's, for every method."""
    monkeypatch.setenv("HOSTMOE_LAYOUT", layout)
    stored = write_checkpoint(tmp_path, "FP8", {1: random_weights(hidden=128, intermediate=256)})[1]
    wrapper = wrapper_of(
        tmp_path, method="FP8", hidden_size=128, moe_intermediate_size=256, gpu_experts_mask=IDENTITY == 1
    )
    wrapper.load_weights(IDENTITY.flip(0))
    shapes = (512 // gpus, 128), (128, 256 // gpus)
    w13, w2 = (torch.zeros(gpus, *shape, dtype=torch.float8_e4m3fn) for shape in shapes)
    w13_scales, w2_scales = (torch.zeros(gpus, rows // 128, columns // 128) for rows, columns in shapes)
    write_expert(wrapper, 1, [w13, w13_scales, w2, w2_scales])
    gate, up, down = (torch.from_numpy(matrices[EXPERTS - 2]) for matrices in stored)
    for gpu in range(gpus):
        expected = torch.cat([gate.chunk(gpus)[gpu], up.chunk(gpus)[gpu]])
        assert torch.equal(w13[gpu].float() * spread(w13_scales[gpu], w13[gpu]), expected)
        assert torch.equal(w2[gpu].float() * spread(w2_scales[gpu], w2[gpu]), down.chunk(gpus, 1)[gpu])


@pytest.mark.parametrize(
    ("method", "files", "message"),
    [
        *((method, method, "needs one of the methods BF16") for method in ("GPTQ_INT4", "LLAMAFILE", "NVFP4")),
        ("FP8", "BF16", "to be FP8"),
        ("FP8", "MXFP8", "to be FP8"),
        ("BF16", "F32", "to be BF16"),
        ("RAWINT4", "MXFP4", "to be RAWINT4"),
    ],
)
def test_experts_that_do_not_fit_the_forks_buffers_are_not_written(tmp_path, method, files, message):
    write_checkpoint(tmp_path, files, {1: random_weights(hidden=128, intermediate=128)})
    wrapper = wrapper_of(tmp_path, method=method, hidden_size=128, moe_intermediate_size=128)
    wrapper.load_weights(IDENTITY)
    buffers = torch.zeros(4, 1, 1 << 16)
    with pytest.raises(hostmoe.Error, match=f"{message}.*leave out --kt-gpu-prefill-token-threshold"):
        write_expert(wrapper, 0, buffers)
    assert not buffers.any()


@pytest.mark.parametrize("bits", ["4", "8"])
@pytest.mark.parametrize("method", ["BF16", "FP8", "FP8_PERCHANNEL", "MXFP8"])
def test_experts_that_a_variable_has_quantized_are_not_written(tmp_path, monkeypatch, method, bits):
    monkeypatch.setenv("HOSTMOE_QUANTIZE", bits)
    write_checkpoint(tmp_path, method, {1: random_weights(hidden=128, intermediate=128)})
    wrapper = wrapper_of(tmp_path, method=method, hidden_size=128, moe_intermediate_size=128)
    wrapper.load_weights(IDENTITY)
    buffers = torch.zeros(4, 1, 1 << 16)
    with pytest.raises(hostmoe.Error, match="unset HOSTMOE_QUANTIZE"):
        write_expert(wrapper, 0, buffers)
    assert not buffers.any()


@pytest.mark.parametrize(
    ("name", "value", "bits", "limit"),
    [("layout", "in_place", 0, 1e-5), ("quantize", "8", 8.5, 0.03), ("kernels", "onednn", 32, 1e-5)],
)
def test_variables_reach_the_layers_and_the_last_load_says_so(folder, monkeypatch, caplog, name, value, bits, limit):
    monkeypatch.setenv(f"HOSTMOE_{name.upper()}", value)
    caplog.set_level("INFO", "hostmoe")
    wrappers = [wrapper_of(folder, layer_idx=layer) for layer in LAYERS]
    for wrapper in wrappers:
        assert "hostmoe holds" not in caplog.text
        wrapper.load_weights(IDENTITY)
    hostmoe.sglang._weights.open_checkpoint.cache_clear()
    assert re.search(f"hostmoe holds the experts of 2 layers .* 2 workers .*{name}={value}", caplog.text)
    assert wrappers[0]._layer.weight_bytes == held_bytes(EXPERTS * 3 * HIDDEN * INTERMEDIATE, bits)
    assert error_of(run(wrappers[0], random_call()), reference(LAYERS[1], *random_call())) < limit


def test_tensors_may_be_reused_after_their_load_whatever_the_layout(folder, monkeypatch):
    monkeypatch.setenv("HOSTMOE_LAYOUT", "in_place")
    wrapper, tensors = wrapper_of(folder), [torch.tensor(each) for each in LAYERS[2]]
    wrapper.load_weights_from_tensors(*tensors, IDENTITY)
    for tensor in tensors:
        tensor.zero_()
    assert error_of(run(wrapper, random_call()), reference(LAYERS[2], *random_call())) < 1e-5


@pytest.mark.parametrize(("limit", "alpha"), [(0.5, 0), (0.5, 1.3), (0, 1.3)])
def test_limit_and_alpha(folder, limit, alpha):
    def activate(gate, up):
        gate, up = np.minimum(gate, limit or np.inf), np.clip(up, -limit or -np.inf, limit or np.inf)
        return gate / (1 + np.exp(-(alpha or 1) * gate)) * (up + (alpha != 0))

    wrapper = wrapper_of(folder, swiglu_limit=limit, swiglu_alpha=alpha)
    wrapper.load_weights(IDENTITY)
    states, ids, weights = random_call()
    call = states * 5, ids, weights
    assert error_of(run(wrapper, call), reference(LAYERS[1], *call, activate)) < 1e-5


@pytest.mark.parametrize("method", METHODS)
def test_each_method_reads_its_published_checkpoint(tmp_path, method):
    hostmoe.sglang._wrapper.shared_backend.cache_clear()
    stored = write_checkpoint(tmp_path, method, {1: random_weights(hidden=256, intermediate=128)})
    wrapper = wrapper_of(tmp_path, method=method, hidden_size=256, moe_intermediate_size=128)
    wrapper.load_weights(IDENTITY)
    states, ids, weights = map(torch.from_numpy, random_call(hidden=256))
    output = run(wrapper, (states.bfloat16(), ids.int(), weights))
    assert output.dtype == torch.bfloat16
    assert error_of(output.float(), reference(stored[1], states.bfloat16().float(), ids.numpy(), weights)) < 0.02


def test_every_accepted_method_is_tested():
    assert set(METHODS) == set(hostmoe.sglang._weights.METHODS)


def test_tensors_and_no_stream(folder):
    wrapper = wrapper_of(folder)
    wrapper.load_weights_from_tensors(*map(torch.from_numpy, LAYERS[2]), IDENTITY)
    states, ids, weights = map(torch.from_numpy, random_call(300))
    wrapper.submit_forward(states[None], ids, weights, None)
    ids.fill_(-1)
    assert error_of(wrapper.sync_forward(states[None], None)[0], reference(LAYERS[2], *random_call(300))) < 1e-5


def test_an_unknown_architecture_is_refused_unless_its_activation_is_stated(folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps({"model_type": "brand_new"}))
    wrapper = wrapper_of(folder)
    with pytest.raises(hostmoe.Error, match="brand_new.*HOSTMOE_ACTIVATION=swiglu"):
        wrapper.load_weights(IDENTITY)
    monkeypatch.setenv("HOSTMOE_ACTIVATION", "swiglu")
    wrapper.load_weights(IDENTITY)
    assert error_of(run(wrapper, random_call()), reference(LAYERS[1], *random_call())) < 1e-5


def test_a_variable_keeps_the_activations_from_being_rounded(tmp_path, monkeypatch):
    stored = write_checkpoint(tmp_path, "LLAMAFILE", LAYERS)[1]
    wrapper, errors = wrapper_of(tmp_path, method="LLAMAFILE"), []
    for setting in "01":
        monkeypatch.setenv("HOSTMOE_PRECISE", setting)
        wrapper.load_weights(IDENTITY)
        errors.append(error_of(run(wrapper, random_call()), reference(stored, *random_call())))
    assert errors[1] < 1e-5 < 1e-3 < errors[0]


@pytest.fixture
def fork(monkeypatch):
    """Stands for the fork's scheduler and its arguments."""
    settings = SimpleNamespace(ep_size=1, moe_dp_size=1, moe_a2a_backend="none", moe_runner_backend="auto")
    vars(settings).update(enable_eplb=False, kt_max_deferred_experts_per_token=None)
    scheduler = type("Scheduler", (), {"stream_output": lambda self, requests: requests})
    monkeypatch.setitem(sys.modules, "sglang.srt.managers.scheduler", SimpleNamespace(Scheduler=scheduler))
    monkeypatch.setitem(sys.modules, "sglang.srt.server_args", SimpleNamespace(get_global_server_args=lambda: settings))
    monkeypatch.setattr(hostmoe.sglang._backend, "failures", hostmoe._runtimes.StreamFailures())
    hostmoe.sglang._fork.attach_to_fork.cache_clear()
    return scheduler(), settings


def test_the_forks_arguments_are_refused_too(folder, fork):
    fork[1].ep_size = 2
    with pytest.raises(ValueError, match="use --tp-size alone"):
        wrapper_of(folder, gpu_experts_mask=IDENTITY < 0)


def test_the_fork_sends_no_tokens_after_a_failed_replay(folder, fork):
    wrapper = wrapper_of(folder, gpu_experts_mask=IDENTITY < 0)
    wrapper.load_weights(IDENTITY)
    stream, inputs = Stream(), [pinned(values) for values in random_call()]
    output, replay = stream.capture(lambda: wrapper.forward(*inputs, stream.cuda_stream))
    replay()
    assert fork[0].stream_output("tokens") == "tokens"
    inputs[1].fill_(99)
    replay()
    assert output.isnan().all()
    with pytest.raises(hostmoe.Error, match="99"):
        fork[0].stream_output("tokens")


@pytest.mark.parametrize("model_type", ["brand_new", "qwen3_moe"])
def test_a_limit_that_sglang_does_not_pass_is_not_dropped(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "swiglu_limit": 7}))
    with pytest.raises(hostmoe.Error, match="activation"):
        wrapper_of(folder).load_weights(IDENTITY)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "AMXINT4"}, "converted.*published checkpoint"),
        ({"method": "MOE_INT8"}, "converted"),
        ({"method": "SYCL_GPTQ_INT4"}, "use GPTQ_INT4"),
        ({"method": "FP4"}, "must be one of BF16"),
        ({"mode": "sft", "lora_rank": 8}, "only the mode 'inference'"),
        ({"num_gpu_experts": 7}, "between 0 and 6"),
        ({"gpu_experts_mask": torch.zeros(1, dtype=torch.bool)}, r"shape \[6\]"),
    ],
)
def test_what_cannot_work_is_refused_at_once(folder, changes, message):
    with pytest.raises(ValueError, match=message):
        wrapper_of(folder, **changes)


def test_weights_of_another_model_are_refused(folder):
    with pytest.raises(hostmoe.Error, match=r"\(6, 64, 96\), but the model's are \(6, 64, 48\)"):
        wrapper_of(folder, moe_intermediate_size=48).load_weights(IDENTITY)
    with pytest.raises(hostmoe.Error, match="before load_weights"):
        run(wrapper_of(folder), random_call())
    for name in ("a.gguf", "b.gguf", "mmproj-a.gguf"):
        write_gguf(folder / name, LAYERS)
    with pytest.raises(hostmoe.Error, match="holds 2 GGUF models"):
        wrapper_of(folder, method="LLAMAFILE").load_weights(IDENTITY)


def test_masks_take_the_most_frequent_of_all_layers():
    counts = torch.tensor([[9, 1, 7], [0, 8, 2]])
    assert generate_gpu_experts_masks(counts, 3).tolist() == [[True, False, True], [False, True, False]]
    assert not generate_gpu_experts_masks(counts, -1).any()
    assert generate_gpu_experts_masks(counts, 99).all()


def test_the_launcher_hides_kt_kernel(tmp_path):
    """The server stands for SGLang's: it imports kt_kernel in a spawned process."""
    (tmp_path / "kt_kernel.py").write_text("")
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text(
        "import multiprocessing, os, sys\n"
        "def scheduler():\n"
        "    from kt_kernel import KTMoEWrapper, generate_gpu_experts_masks\n"
        "    print(KTMoEWrapper.__module__, sys.argv[1:], os.environ['HOSTMOE_SGLANG'])\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=scheduler).start()\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}

    command = [sys.executable, "-m", "hostmoe.sglang", "--tp", "2"]
    assert subprocess.check_output(command, text=True, env=environment) == "hostmoe.sglang._wrapper ['--tp', '2'] 1\n"


def test_stand_in_hides_an_installed_kt_kernel(tmp_path):
    (tmp_path / "kt_kernel.py").write_text("")
    program = """
        import importlib.util, hostmoe.sglang
        assert importlib.util.find_spec("kt_kernel").origin.endswith("kt_kernel.py")
        hostmoe.sglang.stand_in()
        import kt_kernel
        hostmoe.sglang.stand_in()
        assert kt_kernel.KTMoEWrapper is hostmoe.sglang.KTMoEWrapper
    """
    run_program(tmp_path, program)


def test_stand_in_can_be_told_not_to_hide_kt_kernel(tmp_path, monkeypatch):
    (tmp_path / "kt_kernel.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hostmoe.Error, match="kt-kernel is installed"):
        hostmoe.sglang.stand_in(replace=False)
