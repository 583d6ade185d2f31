"""The classes of the package, over NumPy."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from support import EXPERTS, HIDDEN, INTERMEDIATE, error_of, random_call, random_weights, reference, write_gguf

import hostmoe

WEIGHTS = random_weights()


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_a_call_returns_an_array_of_its_inputs_kind(layer, tokens):
    inputs = random_call(tokens)
    for output in (layer.forward(*inputs), layer.submit(*inputs).wait()):
        assert (type(output), output.dtype, output.shape) == (type(inputs[0]), inputs[0].dtype, inputs[0].shape)
        np.testing.assert_allclose(output, reference(WEIGHTS, *inputs), atol=1e-5)


def test_the_output_is_written_where_it_lies(layer):
    states, ids, weights = random_call()
    expected = layer.forward(states, ids, weights)
    memory = np.zeros((9, HIDDEN), "f4")
    view = memory[2:7]
    assert layer.forward(states, ids, weights, output=view) is view
    assert np.array_equal(memory, np.pad(expected, [(2, 2), (0, 0)]))
    assert np.array_equal(layer.forward(states, ids, weights, output=states), expected)


def read_only(array):
    array.flags.writeable = False
    return array


def test_inputs_may_be_read_only(layer):
    expected = layer.forward(*random_call())
    assert np.array_equal(layer.forward(*map(read_only, random_call())), expected)


def test_a_layer_in_place_fetches_ahead(backend):
    layer = backend.load(hostmoe.Experts(*WEIGHTS), layout="in_place", precise=True)
    layer.fetch([0, -1, 2])
    call = random_call()
    assert error_of(layer.forward(*call), reference(WEIGHTS, *call)) < 1e-5
    with pytest.raises(hostmoe.Error, match="no expert 99"):
        layer.fetch([99])


def test_skipped_and_unused_slots_add_nothing(backend):
    states, ids, weights = random_call(20)
    layer = backend.load(hostmoe.Experts(*WEIGHTS), precise=True, left_out={1})
    output = layer.forward(states, np.where(ids == 0, -1, ids), weights, skipped_experts=np.arange(EXPERTS) == 2)
    assert error_of(output, reference(WEIGHTS, states, ids, weights * (ids > 2))) < 1e-5
    assert layer.expert_hits() == [0, *np.bincount(ids.flat)[1:]]


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("hidden_states", [[0.0]], TypeError, "must be an array .* list"),
        ("hidden_states", None, TypeError, "must be an array"),
        ("hidden_states", np.zeros((5, HIDDEN)), TypeError, "must be float32, bfloat16 or float16, not float64"),
        ("hidden_states", np.zeros((5, HIDDEN), ">f4"), TypeError, "must be an array"),
        ("hidden_states", np.zeros(HIDDEN, "f4"), ValueError, r"must have the shape \[any, 64\], not \[64\]"),
        ("hidden_states", np.zeros((HIDDEN, 5), "f4").T, ValueError, "must be contiguous"),
        ("hidden_states", np.zeros((5, HIDDEN), "f4")[::-1], ValueError, "must be contiguous"),
        ("expert_ids", np.zeros((5, 2), "u4"), TypeError, "must be int32 or int64, not uint32"),
        ("expert_ids", np.zeros((4, 2), "i4"), ValueError, r"must have the shape \[5, any\]"),
        ("router_weights", np.zeros((5, 3), "f4"), ValueError, r"must have the shape \[5, 2\], not \[5, 3\]"),
        ("output", read_only(np.zeros((5, HIDDEN), "f4")), ValueError, "is read-only"),
        ("output", np.zeros((6, HIDDEN), "f4"), ValueError, "must have the shape"),
        ("output", np.zeros((5, HIDDEN), "i4"), TypeError, "must be float32"),
        ("skipped_experts", np.zeros(EXPERTS, "i4"), TypeError, "must be bool or uint8"),
        ("skipped_experts", np.zeros(EXPERTS - 1, bool), ValueError, "must have the shape"),
    ],
)
def test_a_wrong_argument_is_named(layer, name, value, error, message):
    arguments = dict(zip(("hidden_states", "expert_ids", "router_weights"), random_call(), strict=True))
    for method in (layer.forward, layer.submit):
        with pytest.raises(error, match=f"^{name} {message}"):
            method(**arguments | {name: value})


def test_an_output_that_partly_overlaps_an_input_is_refused(layer):
    memory = np.zeros((6, HIDDEN), "f4")
    with pytest.raises(ValueError, match="output overlaps hidden_states"):
        layer.forward(memory[:5], *random_call()[1:], output=memory[1:])


def test_a_bad_id_raises_from_every_wait(layer):
    states, ids, weights = random_call()
    ids[3, 1] = 77
    future = layer.submit(states, ids, weights)
    for call in (future.wait, future.wait, lambda: layer.forward(states, ids, weights)):
        with pytest.raises(hostmoe.Error, match="77"):
            call()
    assert future.ready()


def test_blocks_merged_tensors_and_biases(backend):
    kind = gguf.GGMLQuantizationType.Q4_0
    merged = gguf.quantize(np.concatenate(WEIGHTS[:2], 1), kind)
    gate, up = (hostmoe.Projection(half, "Q4_0") for half in np.split(merged, 2, 1))
    bias = random_call(EXPERTS)[0]
    experts = hostmoe.Experts(gate, up, hostmoe.Projection(WEIGHTS[2], bias=bias))
    assert (experts.count, experts.hidden_size, experts.intermediate_size) == (EXPERTS, HIDDEN, INTERMEDIATE)
    states, ids, weights = random_call()
    expected = reference([*np.split(gguf.dequantize(merged, kind), 2, 1), WEIGHTS[2]], states, ids, weights)
    expected += np.einsum("tkh,tk->th", bias[ids], weights)
    assert error_of(backend.load(experts, precise=True).forward(states, ids, weights), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": None}, ValueError, "gate is needed for the activation swiglu"),
        ({"activation": hostmoe.Activation("relu2")}, ValueError, "gate must be None"),
        ({"gate": WEIGHTS[0][:5]}, ValueError, r"gate must have the shape \[6, 96, 64\], not \[5, 96, 64\]"),
        ({"gate": WEIGHTS[0][::-1]}, ValueError, "gate must be contiguous"),
        ({"up": WEIGHTS[2].transpose(0, 2, 1)}, ValueError, "up must be contiguous"),
        ({"up": WEIGHTS[1].astype("u1")}, TypeError, "up must be .* unless it has a format, not uint8"),
        ({"up": hostmoe.Projection(WEIGHTS[1], "q8_0")}, TypeError, "up must be uint8 for the format q8_0"),
        ({"up": hostmoe.Projection(WEIGHTS[1].astype("u1"), "q4_k")}, ValueError, "up: q4_k rows hold a multiple"),
        ({"down": hostmoe.Projection(WEIGHTS[2], bias=np.zeros(6, "f4"))}, ValueError, "down's bias must have the"),
        ({"down": hostmoe.Projection(WEIGHTS[2], scales=np.ones(6))}, TypeError, "down's scales must be float32"),
    ],
)
def test_wrong_weights_are_named(change, error, message):
    with pytest.raises(error, match=message):
        hostmoe.Experts(**dict(zip(("gate", "up", "down"), WEIGHTS, strict=True)) | change)


def test_a_wrong_choice_lists_the_right_ones(backend):
    with pytest.raises(
        ValueError, match="layout must be one of 'automatic', 'in_place', 'widened', 'packed', not 'inplace'"
    ):
        backend.load(hostmoe.Experts(*WEIGHTS), layout="inplace")
    with pytest.raises(ValueError, match=r"format must be one of .*'q4_k'"):
        hostmoe.Projection(WEIGHTS[0], "q4k")


def test_a_checkpoint_gives_its_layers(backend, tmp_path):
    path = tmp_path / "modèle.gguf"
    stored = write_gguf(path, {2: WEIGHTS})
    checkpoint = hostmoe.Checkpoint(path)
    assert (checkpoint.layers, checkpoint.top_k, checkpoint.files) == ([2], 2, [path])
    layer = backend.load(checkpoint.experts(2), precise=True, layout="in_place")
    del checkpoint
    assert error_of(layer.forward(*random_call()), reference(stored[2], *random_call())) < 1e-5
    with pytest.raises(hostmoe.Error, match=r"caf\\xe9"):
        hostmoe.Checkpoint(tmp_path / "caf\udce9")


@pytest.mark.parametrize(("layout", "kept"), [("packed", False), ("in_place", True)])
def test_weights_are_kept_only_in_place(layout, kept):
    weights = random_weights()
    alive = weakref.ref(weights[0])
    layer = hostmoe.Backend().load(hostmoe.Experts(*weights), precise=True, layout=layout)
    del weights
    gc.collect()
    assert (alive() is not None) == kept
    assert error_of(layer.forward(*random_call()), reference(WEIGHTS, *random_call())) < 1e-5
    del layer
    assert alive() is None


def test_a_future_keeps_its_arrays_and_its_layer(backend):
    call = random_call(500)
    alive = [weakref.ref(array) for array in call]
    future = backend.load(hostmoe.Experts(*random_weights()), precise=True, layout="in_place").submit(*call)
    del call
    assert all(array() is not None for array in alive)
    assert error_of(future.wait(), reference(WEIGHTS, *random_call(500))) < 1e-5
    del future
    assert all(array() is None for array in alive)


def test_dropping_a_future_waits_for_it(layer):
    call, output = random_call(2000), np.zeros((2000, HIDDEN), "f4")
    layer.submit(*call, output=output)
    assert np.array_equal(output.copy(), layer.forward(*call))


def test_threads_share_a_layer_and_a_future(layer):
    calls = [random_call(1 + seed, seed) for seed in range(40)]
    future = layer.submit(*random_call(3000))
    with ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(future.wait) for _ in range(3)]
        outputs = list(pool.map(lambda call: layer.forward(*call), calls))
    assert all(wait.result() is future.wait() for wait in waits)
    assert all(np.array_equal(output, layer.forward(*call)) for output, call in zip(outputs, calls, strict=True))


def test_other_threads_run_during_a_call(layer):
    """Only one that runs during the call can see the output half written."""
    call, output = random_call(100_000), np.full((100_000, HIDDEN), np.nan, "f4")
    caller = threading.Thread(target=layer.forward, args=call, kwargs={"output": output})
    caller.start()
    seen = set()
    while caller.is_alive():
        seen.add(tuple(np.isnan(output[[-1, 0], 0])))
    assert (True, False) in seen


def test_progress_is_reported_and_can_end_a_load(backend):
    steps = []
    backend.load(hostmoe.Experts(*WEIGHTS), left_out=[0], progress=lambda *step: steps.append(step))
    assert steps[-1] == (EXPERTS - 1, EXPERTS - 1)
    with pytest.raises(ZeroDivisionError):
        backend.load(hostmoe.Experts(*WEIGHTS), progress=lambda done, total: done / 0)


def test_a_layer_raises_after_its_backend_is_shut_down():
    with hostmoe.Backend(threads=1) as backend:
        assert len(backend.info().cpus) == 1
        layer = backend.load(hostmoe.Experts(*WEIGHTS))
    with pytest.raises(hostmoe.Error, match="shut down"):
        layer.forward(*random_call())


def test_experts_say_whether_they_include_the_routers_scales(tmp_path):
    scales = {"blk.0.ffn_down_exps.scale": np.full(len(WEIGHTS[0]), 2, np.float32)}
    write_gguf(tmp_path / "gemma.gguf", {0: WEIGHTS}, architecture="gemma4", extra=scales)
    assert hostmoe.Checkpoint(tmp_path / "gemma.gguf").experts(0).includes_router_scales
    assert not hostmoe.Experts(*WEIGHTS).includes_router_scales


def test_an_error_has_a_kind_that_survives_pickling(backend, tmp_path):
    write_gguf(tmp_path / "novel.gguf", {0: WEIGHTS}, architecture="novel")
    with hostmoe.Backend(threads=1) as gone:
        pass
    failures = {
        "bad_file": lambda: hostmoe.Checkpoint(tmp_path / "missing.gguf"),
        "unknown_architecture": lambda: hostmoe.Checkpoint(tmp_path / "novel.gguf").experts(0),
        "invalid_argument": lambda: backend.load(hostmoe.Experts(*WEIGHTS), quantize_bits=3),
        "unsupported": lambda: hostmoe.Backend(isa="z80"),
        "shut_down": lambda: gone.load(hostmoe.Experts(*WEIGHTS)),
    }
    for kind, fail in failures.items():
        with pytest.raises(hostmoe.Error) as raised:
            fail()
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.kind, copy.args) == (hostmoe.Error, kind, raised.value.args)
    assert hostmoe.Error("made by a program").kind == "other"


def test_sharing_cores_changes_no_result_and_no_error(layer):
    shared = hostmoe.Backend(share_cores=True).load(hostmoe.Experts(*WEIGHTS), precise=True, kernels="builtin")
    states, ids, weights = random_call()
    assert np.array_equal(shared.forward(states, ids, weights), layer.forward(states, ids, weights))
    with pytest.raises(hostmoe.Error, match="100"):
        shared.forward(states, ids * 0 + 100, weights)
