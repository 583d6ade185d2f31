"""The decisions that the adapters for transformers, vLLM and SGLang share."""

import os
from unittest import mock

import gguf
import pytest
from support import EXPERTS, HIDDEN, INTERMEDIATE, random_weights, write_gguf

import hostmoe
from hostmoe import _runtimes
from hostmoe._runtimes import (
    PlannedLoad,
    announce,
    call_on_stream,
    check_sizes,
    describe_layouts,
    plan_model,
    stored_experts,
)

FLOATS = gguf.GGMLQuantizationType.F32
LAYER_BYTES = 256 << 20
ALL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def layer_of(backend, size):
    experts = hostmoe.Experts(*random_weights())
    return PlannedLoad(backend, experts, size // PlannedLoad(backend, experts, 1).needed_bytes())


@pytest.mark.parametrize("bits", [0, 8, 4])
def test_the_planned_size_is_the_loaded_one(backend, bits):
    experts = hostmoe.Experts(*random_weights(hidden=512, intermediate=512))
    loaded = backend.load(experts, quantize_bits=bits)
    planned = PlannedLoad(backend, experts, EXPERTS, {"quantize_bits": bits})
    assert planned.needed_bytes() == pytest.approx(loaded.weight_bytes, rel=0.02)


def test_layers_that_fit_alone_are_refused_together(backend, monkeypatch):
    layer = layer_of(backend, LAYER_BYTES)
    too_many = [layer] * (ALL_MEMORY // LAYER_BYTES + 2)
    plan_model([layer], "Use fewer")
    with pytest.raises(hostmoe.Error, match="GB of memory are free.*Use fewer") as refusal:
        plan_model(too_many, "Use fewer")
    assert refusal.value.kind == "out_of_memory"
    monkeypatch.setenv("HOSTMOE_CHECK_MEMORY", "0")
    plan_model(too_many, "Use fewer")


def checkpoint_of(folder, architecture="qwen3moe"):
    write_gguf(folder / "model.gguf", {0: random_weights(), 1: random_weights(1)}, architecture, FLOATS)
    return hostmoe.Checkpoint(folder / "model.gguf")


@pytest.mark.parametrize(
    ("variables", "given", "bits"),
    [
        ({}, None, 0),
        ({"HOSTMOE_LAYOUT": "packed"}, None, 32),
        ({"HOSTMOE_QUANTIZE": "4"}, None, 4.5),
        ({"HOSTMOE_QUANTIZE": "4"}, 8, 8.5),
        ({"HOSTMOE_LAYOUT": "in_place"}, None, 0),
        ({"HOSTMOE_LAYOUT": "in_place"}, 8, 8.5),
    ],
)
def test_the_planned_size_follows_the_variables(backend, tmp_path, variables, given, bits):
    with mock.patch.dict(os.environ, variables):
        planned = PlannedLoad(backend, checkpoint_of(tmp_path).experts(0), EXPERTS, {"quantize_bits": given})
        assert planned.needed_bytes() == EXPERTS * 3 * HIDDEN * INTERMEDIATE * bits / 8


def test_a_planned_model_that_exceeds_the_memory_is_computed_in_place(tmp_path):
    backend, experts = hostmoe.Backend(), checkpoint_of(tmp_path).experts(0)
    load = PlannedLoad(backend, experts, EXPERTS)
    plan_model([load] * 2, "Use fewer")
    assert backend.load(experts).layout == "packed"
    too_many = mock.MagicMock(**{"__iter__.return_value": [load], "__len__.return_value": 2_000_000_000})
    plan_model(too_many, "Use fewer")
    assert backend.load(experts).layout == "in_place"
    assert backend.load(experts, model_layers=2).layout == "packed"


def test_the_start_up_line_says_what_widening_has_cost():
    layers = [mock.Mock(layout="widened", extra_bytes=2**28)] * 3 + [mock.Mock(layout="packed", extra_bytes=0)]
    assert describe_layouts(layers) == "3 widened for 0.75 GiB of that, 1 packed"


@pytest.mark.parametrize(
    ("cores", "gpu_drivers", "fewest", "threads"),
    [
        (16, 1, 1, 15),
        (16, 4, 1, 12),
        (9, 8, 1, 5),
        (2, 1, 1, 1),
        (2, 1, 2, 2),
        (3, 1, 2, 2),
        (1, 1, 2, 1),
        (8, 0, 1, 0),
    ],
)
def test_cores_are_left_to_the_gpus_and_only_one_backend_starts(monkeypatch, cores, gpu_drivers, fewest, threads):
    monkeypatch.delenv("HOSTMOE_THREADS", raising=False)
    monkeypatch.setattr(_runtimes, "_count_workers", lambda nodes, rank, ranks: cores)
    monkeypatch.setattr(_runtimes, "Backend", mock.Mock())
    _runtimes.start_backend(gpu_drivers, fewest_workers=fewest)
    _runtimes.Backend.assert_called_once_with(threads=threads, nodes=(), rank=0, ranks=1)


def test_a_chosen_worker_count_is_kept(monkeypatch):
    monkeypatch.setenv("HOSTMOE_THREADS", "3")
    assert len(_runtimes.start_backend(1).info().cpus) == 3
    assert len(_runtimes.start_backend(1, threads=5).info().cpus) == 5


def test_workers_are_counted_as_a_backend_would_place_them(monkeypatch):
    cpus = hostmoe.Backend().info().cpus
    assert _runtimes._count_workers((), 0, 1) == len(cpus)
    assert _runtimes._count_workers((), 0, len(cpus)) == 1
    monkeypatch.setenv("HOSTMOE_CPUS", str(cpus[-1]))
    assert _runtimes._count_workers((), 0, 1) == 1


@pytest.mark.parametrize(
    ("architecture", "variable", "stated", "kind"),
    [
        ("qwen3moe", "", {}, "swiglu"),
        ("qwen3moe", "reglu", {"if_unknown": "geglu"}, "swiglu"),
        ("qwen3moe", "reglu", {"if_known": "geglu"}, "geglu"),
        ("novel", "", {"if_unknown": "geglu"}, "geglu"),
        ("novel", "reglu", {"if_unknown": "geglu"}, "geglu"),
        ("novel", "reglu", {"if_known": "geglu"}, "geglu"),
        ("novel", "ReGLU", {}, "reglu"),
        ("novel", "reglu", {}, "reglu"),
    ],
)
def test_who_states_the_activation(tmp_path, monkeypatch, caplog, architecture, variable, stated, kind):
    monkeypatch.setenv("HOSTMOE_ACTIVATION", variable)
    checkpoint = checkpoint_of(tmp_path, architecture)
    activations = {name: hostmoe.Activation(each) for name, each in stated.items()}
    assert [stored_experts(checkpoint, layer, **activations).activation.kind for layer in (0, 1)] == [kind] * 2
    assert caplog.text.count("does not know this architecture") == (architecture == "novel" and "if_unknown" in stated)


def test_an_unknown_family_is_refused_if_nobody_states_its_activation(tmp_path):
    with pytest.raises(hostmoe.Error, match="'novel' is unknown.*HOSTMOE_ACTIVATION=swiglu") as refusal:
        stored_experts(checkpoint_of(tmp_path, "novel"), 0, if_known=hostmoe.Activation())
    assert refusal.value.kind == "unknown_architecture"


def test_only_the_intermediate_size_may_be_padded():
    experts = hostmoe.Experts(*random_weights())
    check_sizes(experts, (6, 64, 96), "here")
    check_sizes(experts, (8, 64, 96), "here", count=8)
    check_sizes(experts, (6, 64, 128), "here", padded=True)
    for wanted, padded in [((6, 64, 128), False), ((6, 64, 64), True), ((6, 128, 128), True), ((8, 64, 96), True)]:
        with pytest.raises(hostmoe.Error, match=r"here: .* are \(6, 64, 96\), but the model's are"):
            check_sizes(experts, wanted, "here", padded=padded)


def test_the_start_up_line_has_the_options_that_took_effect(tmp_path, monkeypatch):
    """Quantizing needs a copy, so the variable cannot keep the second layer in place."""
    for name, value in {"LAYOUT": "in_place", "PRECISE": "1", "KERNELS": "builtin"}.items():
        monkeypatch.setenv(f"HOSTMOE_{name}", value)
    backend, experts, write = hostmoe.Backend(threads=3), checkpoint_of(tmp_path).experts(0), mock.Mock()
    announce(write, backend, [backend.load(experts), backend.load(experts), backend.load(experts, quantize_bits=8)])
    write.assert_called_once_with(
        "hostmoe holds the experts of 3 layers in 0.00 GiB (1 packed, 2 in place), "
        f"and runs them on 3 workers with {backend.info().isa} "
        "(layout=automatic quantize=8 precise=1 kernels=builtin; layout=in_place quantize=0 precise=1 kernels=builtin)"
    )


@pytest.mark.parametrize("name", ["THREADS", "LAYOUT", "PRECISE", "QUANTIZE", "KERNELS", "DRAFT"])
def test_a_bad_variable_is_refused_before_anything_starts(monkeypatch, name):
    monkeypatch.setenv(f"HOSTMOE_{name}", "nonsense")
    with pytest.raises(hostmoe.Error, match=f"HOSTMOE_{name} must be"):
        _runtimes.check_settings()


@pytest.mark.parametrize(
    ("failing", "error", "steps"),
    [
        ("meanwhile", ValueError, ["enqueue", "meanwhile", "join"]),
        ("enqueue", KeyboardInterrupt, ["enqueue", "join"]),
        ("enqueue", hostmoe.Error, ["enqueue"]),
        ("enqueue", ValueError, ["enqueue"]),
    ],
)
def test_a_stream_call_leaves_no_batch_of_its_own_unjoined(failing, error, steps):
    layer = mock.Mock(**{f"{failing}.side_effect": error})
    with pytest.raises(error):
        call_on_stream(layer, 0, (), layer.meanwhile)
    assert [name for name, *_ in layer.mock_calls] == steps
