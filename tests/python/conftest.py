"""What the tests of the binding share."""

import pytest
from support import random_weights

import hostmoe


@pytest.fixture(scope="module")
def backend():
    with hostmoe.Backend() as made:
        yield made


@pytest.fixture(scope="module")
def layer(backend):
    return backend.load(hostmoe.Experts(*random_weights()), precise=True, kernels="builtin")
