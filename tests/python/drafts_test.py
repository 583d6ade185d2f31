"""Which of a checkpoint's experts are a draft model's, and where they go."""

import os
import tempfile

import pytest
from published import write_checkpoint
from safetensors.torch import load_file, save_file
from support import EXPERTS, error_of, random_call, random_weights, reference

import hostmoe
from hostmoe import _drafts


def checkpoint_with(folder, *prefixes):
    """Its main model has layers 0 and 1. The further stacks have these prefixes, and all are FP8 by block."""
    layers = {n: random_weights(n, hidden=128, intermediate=128) for n in range(2 + len(prefixes))}
    stored = write_checkpoint(folder, "FP8", layers)
    tensors = load_file(folder / "model.safetensors")
    for number, prefix in enumerate(prefixes, 2):
        tensors = {name.replace(f"model.layers.{number}.mlp", prefix): each for name, each in tensors.items()}
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return hostmoe.Checkpoint(folder), stored


def draft_of(checkpoint, architecture="TinyMTP", is_head=True, is_in_main_files=True):
    return _drafts.Draft(checkpoint, architecture, is_head=is_head, is_in_main_files=is_in_main_files, main_layers=2)


def error_at(backend, draft, position, expected):
    stored, call = draft.stored_layer(position), random_call(hidden=128)
    layer = backend.load(stored.checkpoint.experts(stored.number), precise=True)
    stored.close()
    return error_of(layer.forward(*call), reference(expected, *call))


@pytest.mark.parametrize(
    "prefixes",
    [
        ("model.layers.2.mlp", "model.layers.3.mlp"),
        ("mtp.layers.0.mlp", "mtp.layers.1.mlp"),
        ("mtp.9.ffn", "mtp.10.ffn"),
        ("model.mtp_layers.0.block.mlp", "model.mtp_layers.1.block.mlp"),
    ],
)
def test_a_head_gets_its_own_experts_in_order(tmp_path, backend, prefixes):
    checkpoint, stored = checkpoint_with(tmp_path, *prefixes)
    for position in (0, 1):
        assert error_at(backend, draft_of(checkpoint), position, stored[2 + position]) < 1e-5


def test_a_head_in_place_outlives_the_folder_of_its_copy(tmp_path, backend, monkeypatch):
    monkeypatch.setenv("HOSTMOE_LAYOUT", "in_place")
    checkpoint, expected = checkpoint_with(tmp_path, "mtp.layers.0.mlp")
    stored, call = draft_of(checkpoint).stored_layer(0), random_call(hidden=128)
    layer = backend.load(stored.checkpoint.experts(stored.number), precise=True)
    stored.close()
    del stored
    assert "layout=in_place" in layer._options
    assert error_of(layer.forward(*call), reference(expected[2], *call)) < 1e-5


def test_a_copy_leaves_nothing_behind(tmp_path, backend, monkeypatch):
    checkpoint, stored = checkpoint_with(tmp_path, "mtp.layers.0.mlp")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = sorted(tmp_path.iterdir()), os.listdir("/proc/self/fd")
    error_at(backend, draft_of(checkpoint), 0, stored[2])
    assert (sorted(tmp_path.iterdir()), os.listdir("/proc/self/fd")) == before


def test_a_draft_with_its_own_files_starts_at_their_first_layer(tmp_path, backend):
    checkpoint, stored = checkpoint_with(tmp_path)
    for draft in (draft_of(checkpoint, is_in_main_files=False), draft_of(checkpoint, "Whole", is_head=False)):
        assert error_at(backend, draft, 0, stored[0]) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "prefixes"),
    [("TinyMTP", ()), ("TinyMTP", ("mtp.a.0.mlp", "mtp.b.0.mlp")), ("OtherHead", ("model.layers.2.mlp",))],
)
def test_experts_in_doubt_stay_on_the_gpu_unless_the_cpu_is_asked_for(tmp_path, monkeypatch, architecture, prefixes):
    draft = draft_of(checkpoint_with(tmp_path, *prefixes)[0], architecture)
    with _drafts.else_on_gpu():
        pytest.fail(f"it answered {draft.goes_to_cpu(0, EXPERTS)}")
    monkeypatch.setenv("HOSTMOE_DRAFT", "cpu")
    with pytest.raises(hostmoe.Error, match="not clear which"), _drafts.else_on_gpu():
        draft.goes_to_cpu(0, EXPERTS)


@pytest.mark.parametrize("prefix", ["model.layers.2.mlp", "mtp.layers.0.mlp"])
def test_only_a_large_draft_goes_to_the_cpu_by_default(tmp_path, monkeypatch, prefix):
    draft, size = draft_of(checkpoint_with(tmp_path, prefix)[0]), EXPERTS * 3 * (128 * 128 + 4)
    for large in (size, size - 1):
        monkeypatch.setattr(_drafts, "LARGE_BYTES", large)
        assert draft.goes_to_cpu(0, EXPERTS) == (size > large)
