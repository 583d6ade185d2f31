"""Calls on CUDA streams, over the simulated driver."""

import gc
import weakref

import numpy as np
import pytest
import torch
from simulated_gpu import LEGACY_DEFAULT, PER_THREAD_DEFAULT, DeviceArray, Stream, pinned, pinned_bytes
from support import random_call, small_layer

import hostmoe


@pytest.fixture(params=["memory_operations", "host_functions"])
def layer(request):
    return small_layer(handoff=request.param)


def test_device_arrays_are_exported_without_synchronizing(layer):
    stream, call = Stream(), random_call()
    arrays = [DeviceArray(values, stream) for values in (*call, call[0] * 0)]
    layer.enqueue(stream, *arrays[:3], output=arrays[3])
    assert layer.join(stream.cuda_stream) is arrays[3]
    assert np.array_equal(arrays[3].download(), layer.forward(*call))
    assert {export for array in arrays for export in array.export_streams} == {-1}


def enqueue_temporary_states(layer, stream, call, output):
    """Returns a weak reference to the hidden states, which only hostmoe keeps alive."""
    states = call[0].numpy()
    layer.enqueue(stream, states, *call[1:], output=output)
    layer.join(stream)
    return weakref.ref(states)


def test_host_arrays_live_until_the_stream_has_passed_the_join(layer):
    stream, call = Stream(), [pinned(values) for values in random_call()]
    output = pinned(call[0])
    enqueue_temporary_states(layer, stream, call, output)  # The first call may wait for the stream.
    with stream.held():
        states = enqueue_temporary_states(layer, stream, call, output)
        enqueue_temporary_states(layer, stream, call, output)
        assert states() is not None
    enqueue_temporary_states(layer, stream, call, output)
    assert states() is None
    stream.synchronize()


def test_a_graph_keeps_its_host_arrays(layer):
    stream, values = Stream(), random_call()
    call, output = [pinned(array) for array in values], pinned(values[0])
    states, replay = stream.capture(lambda: enqueue_temporary_states(layer, stream, call, output))
    for _ in range(2):
        enqueue_temporary_states(layer, stream, call, pinned(output))
        stream.synchronize()
    assert states() is not None
    replay()
    assert np.array_equal(output.numpy(), layer.forward(*values))


@pytest.mark.parametrize("handle", [LEGACY_DEFAULT, PER_THREAD_DEFAULT])
def test_a_default_stream_orders_the_call(layer, handle):
    stream, values = Stream(handle), random_call()
    call, late_states = [pinned(array) for array in (values[0] * 0, *values[1:])], pinned(values[0])
    layer.enqueue(stream, *call)
    layer.join(stream)
    with stream.held():
        stream.copy(call[0], late_states)
        layer.enqueue(stream, *call)
        output = layer.join(stream)
    assert np.array_equal(output.numpy(), layer.forward(*values))


@pytest.mark.parametrize("share", [False, True])
def test_graphs_share_staging_only_on_request(share):
    layer, stream = small_layer(graphs_share_staging=share), Stream()
    call = [pinned(values) for values in random_call()]
    output, pinned_after = pinned(call[0]), []
    gc.collect()  # An earlier test's backend must not give back its memory meanwhile.
    for _ in range(2):
        stream.capture(lambda: enqueue_temporary_states(layer, stream, call, output))
        pinned_after.append(pinned_bytes())
    assert (pinned_after[0] == pinned_after[1]) == share


def test_memory_in_the_wrong_place_is_named(layer):
    stream, call = Stream(), random_call()
    with pytest.raises(ValueError, match="expert_ids is on a CUDA device, but must be in host memory"):
        layer.forward(call[0], DeviceArray(call[1], stream), call[2])
    with pytest.raises(hostmoe.Error, match=r"router_weights.*pinned"):
        layer.enqueue(stream, pinned(call[0]), pinned(call[1]), call[2])
    with pytest.raises(hostmoe.Error, match="no batch on that stream"):
        layer.join(stream)
    with pytest.raises(TypeError, match="stream must be"):
        layer.enqueue("default", *map(pinned, call))


def test_a_failure_gives_nan_and_raises_later(layer):
    stream, (states, ids, weights) = Stream(), random_call()
    layer.enqueue(stream, *map(pinned, (states, ids, weights)))  # the first may wait for the stream
    layer.join(stream)
    with stream.held():
        layer.enqueue(stream, *map(pinned, (states, ids * 0 + 99, weights)))
        output = layer.join(stream)
    assert torch.isnan(output).all()
    with pytest.raises(hostmoe.Error, match="99"):
        layer.forward(states, ids, weights)
