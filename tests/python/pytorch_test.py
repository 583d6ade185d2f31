"""The binding over PyTorch's tensors, and beside its threads."""

import numpy as np
import pytest
import torch
from exit_test import BUSY_PROGRAM
from support import EXPERTS, HIDDEN, error_of, random_call, random_weights, reference, run_program

import hostmoe

WEIGHTS = random_weights()


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_a_call_on_tensors_returns_a_tensor(layer, tokens):
    call = random_call(tokens)
    inputs = [torch.from_numpy(array) for array in call]
    for output in (layer.forward(*inputs), layer.submit(*inputs).wait()):
        assert (type(output), output.dtype, output.shape) == (torch.Tensor, inputs[0].dtype, inputs[0].shape)
        np.testing.assert_allclose(output.numpy(), reference(WEIGHTS, *call), atol=1e-5)


def test_the_output_may_be_a_view_and_an_input_may_require_gradients(layer):
    states, ids, weights = random_call()
    memory = torch.zeros(9, HIDDEN)
    view = memory[2:7]
    assert layer.forward(torch.from_numpy(states).requires_grad_(), ids, weights, output=view) is view
    assert np.array_equal(memory, np.pad(layer.forward(states, ids, weights), [(2, 2), (0, 0)]))


@pytest.mark.parametrize(
    ("states", "error", "message"),
    [
        (torch.zeros(HIDDEN).expand(5, -1), ValueError, "must be contiguous"),
        (torch.zeros(5, HIDDEN, device="meta"), TypeError, "cannot be exported"),
        (torch.zeros(5, HIDDEN).to_sparse(), TypeError, "cannot be exported"),
    ],
)
def test_a_wrong_tensor_is_named(layer, states, error, message):
    for method in (layer.forward, layer.submit):
        with pytest.raises(error, match=f"^hidden_states {message}"):
            method(states, *random_call()[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_are_rounded_once(layer, dtype):
    states, ids, weights = map(torch.from_numpy, random_call())
    states, weights = states.to(dtype), weights.to(dtype)
    wide = layer.forward(states.float(), ids, weights.float())
    assert torch.equal(layer.forward(states, ids.int(), weights), wide.to(dtype))
    assert torch.equal(layer.forward(states, ids, weights, output=torch.empty_like(wide)), wide)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8])
def test_weights_take_their_format_from_their_type(backend, dtype):
    stored = [(torch.from_numpy(matrix) * 64).to(dtype) for matrix in WEIGHTS]
    scales = np.linspace(0.01, 0.02, EXPERTS, dtype="f4")
    layer = backend.load(hostmoe.Experts(*(hostmoe.Projection(each, scales=scales) for each in stored)), precise=True)
    decoded = [each.float().numpy() * scales[:, None, None] for each in stored]
    assert error_of(layer.forward(*random_call()), reference(decoded, *random_call())) < 1e-5


def test_tensors_are_let_go_after_good_and_bad_calls(layer):
    states, ids, weights = map(torch.from_numpy, random_call())
    before = states._use_count()
    layer.forward(states, ids, weights)
    with pytest.raises(TypeError):
        layer.forward(states, weights, weights)
    assert states._use_count() == before


@pytest.mark.parametrize("first", ["torch", "hostmoe"])
def test_onednn_works_beside_pytorchs(tmp_path, first):
    program = f"""
        import {first}, torch
        # support
        threads = torch.get_num_threads()
        for share_cores in (False, True):
            backend = hostmoe.Backend(share_cores=share_cores)
            layer = backend.load(hostmoe.Experts(*random_weights()), kernels="onednn", precise=True)
            assert torch.conv2d(torch.ones(8, 8, 64, 64), torch.ones(8, 8, 3, 3)).eq(72).all()
            assert error_of(layer.forward(*random_call(99)), reference(random_weights(), *random_call(99))) < 1e-5
        assert torch.get_num_threads() == threads
    """
    run_program(tmp_path, program)


def test_a_forked_child_does_not_enter_its_parents_openmp_team(tmp_path):
    program = """
        import os, torch
        # support
        torch.set_num_threads(2)
        layer = small_layer(share_cores=True)
        layer.forward(*random_call())
        if os.fork() == 0:
            try:
                layer.forward(*random_call())
            except hostmoe.Error:
                os._exit(5)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    run_program(tmp_path, program, status=5)


@pytest.mark.parametrize("before", ["import hostmoe", "pass"])
def test_a_forked_child_can_share_cores_with_a_backend_of_its_own(tmp_path, before):
    program = f"""
        import os, signal, sys, torch
        {before}
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        if os.fork() != 0:
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(100)
        # support
        output = small_layer(share_cores=True).forward(*random_call())
        os._exit(5 if error_of(output, reference(random_weights(), *random_call())) < 0.05 else 1)
    """
    run_program(tmp_path, program, status=5)


def test_the_interpreter_exits_while_daemons_pass_tensors(tmp_path):
    """No tensor is freed outside hostmoe, where a daemon thread is PyTorch's own business."""
    ending = (
        "import torch; call = [torch.from_numpy(each) for each in call]; out = call[0].clone(); "
        "in_daemons(lambda: layer.submit(*call)); in_daemons(lambda: layer.forward(*call, output=out))"
    )
    assert run_program(tmp_path, BUSY_PROGRAM, ending, status=7).stderr == ""
