"""What the comparisons with the formats' and the models' owners share. They run in an environment of their own."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from unfinished import config_copy, cut_copy


def command(name, *arguments):
    result = subprocess.run([os.environ[name], *map(str, arguments)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(1)
    with torch.no_grad():
        yield


def check_plan(checkpoint, scratch, config_states_all):
    """`hostmoe plan` must give the bytes that a load takes, from the files, from their headers and from the config."""

    def planned(model):  # Without memory nothing is timed.
        return json.loads(command("HOSTMOE", "plan", model, "--json", "--top-k", 2, "--ram", 0))["expert_bytes"]

    loaded = json.loads(command("HOSTMOE", "bench", "--load", "--checkpoint", checkpoint, "--json"))["weight_bytes"]
    models = [checkpoint, cut_copy(checkpoint, scratch / "cut")]
    if config_states_all:
        models.append(config_copy(checkpoint, scratch / "config"))
    assert [planned(model) for model in models] == pytest.approx([loaded] * len(models), rel=0.02)


@pytest.fixture
def check_layer(tmp_path, tmp_path_factory):
    """Compares a layer of a checkpoint, packed and in place, with a function of (states, ids, weights)."""

    def check(checkpoint, layer, hidden, experts, expected_of, *, config_states_all=False):
        call = {
            "hidden_states": torch.randn(9, hidden),
            "expert_ids": torch.rand(9, experts).topk(2).indices,
            "router_weights": torch.rand(9, 2) + 0.1,
        }
        save_file(call, tmp_path / "in")
        expected = expected_of(*call.values())
        for layout in ("packed", "in_place"):
            files = ("--input", tmp_path / "in", "--output", tmp_path / "out")
            command("HOSTMOE", "run", checkpoint, "--layer", layer, *files, "--precise", "--layout", layout)
            error = (load_file(tmp_path / "out")["output"] - expected).norm() / expected.norm()
            print(f"{layout}: off by {error:.1e}")
            assert error <= 1e-4
        check_plan(checkpoint, tmp_path_factory.mktemp("plan"), config_states_all)

    return check


@pytest.fixture
def decode(tmp_path):
    """Layer 0's weights as hostmoe decodes them, and the names of the forms that hold them."""

    def weights_of(checkpoint):
        forms = command("HOSTMOE_DECODE", checkpoint, 0, tmp_path).split()
        return {name: load_file(tmp_path / f"{name}.decoded")[name] for name in ("gate", "up", "down")}, forms

    return weights_of
