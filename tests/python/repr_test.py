"""How the package's objects print."""

import os

import numpy as np
import pytest
from support import random_call, random_weights, run_program, write_gguf

import hostmoe

SIZES = "experts=6, hidden_size=64, intermediate_size=96"


def test_every_public_class_describes_itself_also_after_shutdown(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(path, {3: random_weights()})
    checkpoint = hostmoe.Checkpoint(path)
    with hostmoe.Backend(threads=1, isa="portable", pin=False) as backend:
        layer = backend.load(checkpoint.experts(3), layout="packed")
        future = layer.submit(*random_call())
        assert repr(backend) == "Backend(workers=1, isa='portable', pinned=False)"
    expected = {
        hostmoe.Activation("swiglu", limit=7): "'swiglu', limit=7, alpha=1.702",
        backend: "workers=1, isa='portable', pinned=False, shut down",
        backend.info(): "workers=1, isa='portable', pinned=False",
        checkpoint: f"'{path}', layers=1",
        layer.counters(): "calls=1, tokens=5, ",
        hostmoe.Error("it broke", kind="bad_file"): "'it broke', kind='bad_file'",
        hostmoe.Experts(*random_weights()): f"{SIZES}, activation='swiglu'",
        future: "ready",
        layer: f"'{path}, layer 3', {SIZES}, layout='packed'",
        hostmoe.MatrixCopy(2, "down", shard=1, shards=2): "expert=2, matrix='down', shard=1, shards=2",
        hostmoe.Projection(np.zeros(1), "q4_k", bias=np.zeros(1)): "ndarray, format='q4_k', with bias",
        hostmoe.Router(np.zeros((6, 64), np.float32)): "count=6, hidden_size=64, format='f32'",
        checkpoint.tensors(3, 0)[0]: "'blk.3.ffn_",
    }
    public = [getattr(hostmoe, name) for name in hostmoe.__all__]
    assert {type(each) for each in expected} == {each for each in public if isinstance(each, type)}
    for each, start in expected.items():
        assert repr(each).startswith(f"{type(each).__name__}({start}")


def test_a_backend_whose_init_failed_can_be_shown_in_a_traceback():
    backend = hostmoe.Backend.__new__(hostmoe.Backend)
    with pytest.raises(hostmoe.Error):
        backend.__init__(isa="none such")
    assert repr(backend) == "Backend(not initialized)"


def test_a_path_need_not_be_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.gguf")
    write_gguf(path, {0: random_weights()})
    checkpoint = hostmoe.Checkpoint(path)
    for each in (checkpoint, checkpoint.experts(0)):
        assert "xff.gguf" in repr(each)


def test_a_running_call_and_a_forked_child_hold_no_repr_up(tmp_path):
    program = """
    import os
    # support
    backend = hostmoe.Backend(threads=1)
    layer = backend.load(hostmoe.Experts(*random_weights(experts=1, hidden=32, intermediate=32768)))
    slots = (1 << 17, 64)
    future = layer.submit(np.zeros((1 << 17, 32), np.float32), np.zeros(slots, np.int32), np.zeros(slots, np.float32))
    shown = repr(backend), repr(layer)
    if os.fork() == 0:
        os._exit((repr(backend), repr(layer)) != shown or not repr(future).startswith("Future("))
    status, while_running = os.wait()[1], repr(future)
    future.cancel()
    assert (status, while_running) == (0, "Future(pending)")
    """
    run_program(tmp_path, program)
