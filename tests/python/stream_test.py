"""Calls on CUDA streams, over the simulated driver."""

import weakref

import numpy as np
import pytest
import torch
from simulated_gpu import DeviceArray, Stream, pinned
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


def test_arrays_live_until_the_join(layer):
    stream, call = Stream(), [pinned(values) for values in random_call()]
    states = call[0].numpy()
    alive = weakref.ref(states)
    layer.enqueue(stream, states, *call[1:], output=pinned(call[0]))
    del states
    assert alive() is not None
    layer.join(stream)
    stream.synchronize()
    assert alive() is None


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
