"""Background calls, cancelling, experts that come and go, and counters, as Python has them."""

import json
import weakref

import numpy as np
import pytest
from support import EXPERTS, error_of, random_call, random_weights, reference, run_program, write_gguf

import hostmoe

ENDLESS = """
    import os, signal, threading
    # support
    backend = hostmoe.Backend(threads=1)
    layer = backend.load(hostmoe.Experts(*random_weights(experts=1, hidden=32, intermediate=32768)))
    call = np.zeros((1 << 17, 32), np.float32), np.zeros((1 << 17, 64), np.int32), np.zeros((1 << 17, 64), np.float32)
"""


@pytest.fixture
def backend():
    with hostmoe.Backend(threads=2) as made:
        yield made


@pytest.fixture
def layer(backend):
    return backend.load(hostmoe.Experts(*random_weights()), precise=True)


@pytest.mark.parametrize("waiting", ["layer.forward(*call)", "layer.submit(*call, background=True).wait()"])
def test_ctrl_c_ends_a_call_that_would_take_many_minutes(tmp_path, waiting):
    program = f"""
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        {waiting}
    except KeyboardInterrupt:
        backend.shut_down()
        sys.exit(3)
    """
    run_program(tmp_path, ENDLESS + program, status=3)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "waiting",
    [
        "backend.load(hostmoe.Experts(*random_weights()))",
        "layer.forward(*(a[:1] for a in call), background=background)",
    ],
)
def test_ctrl_c_ends_a_wait_behind_a_submitted_call(tmp_path, waiting, background):
    program = f"""
    background = {background}
    ahead = layer.submit(*call, background=background)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        {waiting}
    except KeyboardInterrupt:
        status = 4 if ahead.ready() else 3
        ahead.cancel()
        sys.exit(status)
    """
    run_program(tmp_path, ENDLESS + program, status=3)


def test_a_background_call_is_overtaken_and_cancelled_from_another_thread(tmp_path):
    program = """
    first, second = (layer.submit(*call, background=True) for _ in range(2))
    layer.forward(*(array[:1, :2] if array.shape[1] == 64 else array[:1] for array in call))
    assert not first.wait_for(0.01)
    threading.Timer(0.1, first.cancel).start()
    for future in first, second:
        try:
            future.wait()
        except hostmoe.Error as error:
            print(error.kind)
        backend.shut_down(cancel=True)
    """
    assert run_program(tmp_path, ENDLESS + program).stdout.split() == ["cancelled"] * 2


def test_a_shared_expert_adds_to_the_routed_ones(backend, layer):
    call, weights = random_call(), random_weights(seed=1, experts=1)
    shared = backend.load(hostmoe.Experts(*weights), precise=True)
    everyone = np.zeros((5, 1), np.int32), np.ones((5, 1), np.float32)
    output = shared.forward(call[0], *everyone, output=layer.forward(*call), adds_to_output=True)
    assert error_of(output, reference(random_weights(), *call) + reference(weights, call[0], *everyone)) < 1e-5
    with pytest.raises(ValueError, match="needs an output"):
        layer.forward(*call, adds_to_output=True)


def test_experts_leave_and_return_and_their_hits_stay(layer):
    call = random_call()
    whole = layer.forward(*call)
    layer.drop_experts(range(EXPERTS))
    assert not layer.forward(*call).any()
    layer.load_experts(hostmoe.Experts(*random_weights()), range(EXPERTS))
    assert np.array_equal(layer.forward(*call), whole)
    assert layer.reset_expert_hits() == list(3 * np.bincount(call[1].ravel(), minlength=EXPERTS))
    assert not any(layer.expert_hits())


def test_matrices_are_written_to_arrays_and_to_addresses(layer):
    _, up, down = random_weights()
    rows, columns = np.empty_like(up[2, 48:]), np.empty_like(down[2, :, 48:])
    assert layer.copy_bytes(hostmoe.MatrixCopy(2, "up", shards=2)) == (rows.nbytes, 0, 0)
    copies = [
        hostmoe.MatrixCopy(2, "up", rows, shard=1, shards=2),
        hostmoe.MatrixCopy(2, "down", columns.ctypes.data, shard=1, shards=2),
    ]
    assert layer.write_experts(copies).wait() is None
    assert np.array_equal(rows, up[2, 48:])
    assert np.array_equal(columns, down[2, :, 48:])
    with pytest.raises(ValueError, match="codes must have 24576 bytes"):
        layer.write_experts([hostmoe.MatrixCopy(2, "up", rows)])

    target = np.empty_like(up[2])
    alive, future = weakref.ref(target), layer.write_experts([hostmoe.MatrixCopy(2, "up", target)])
    del target
    future.wait()
    assert np.array_equal(alive(), up[2])


def test_a_checkpoint_gives_an_experts_tensors(tmp_path):
    write_gguf(tmp_path / "model.gguf", {0: random_weights()})
    tensors = {tensor.name: tensor for tensor in hostmoe.Checkpoint(tmp_path / "model.gguf").tensors(0, 1)}
    up = tensors["blk.0.ffn_up_exps.weight"]
    assert (up.type, up.shape, len(up.data)) == ("Q8_0", [96, 64], 96 * 68)
    assert up.data in (tmp_path / "model.gguf").read_bytes()


def test_counters_and_a_trace(backend, layer):
    backend.start_trace()
    layer.forward(*random_call())
    events = json.loads(backend.stop_trace())["traceEvents"]
    assert [(each["name"], each["args"]) for each in events if each.get("cat") == "call"] == [
        ("unnamed 1", {"tokens": 5})
    ]
    assert (layer.counters().calls, backend.counters().tokens) == (1, 5)
