"""The README's command on one small model. It needs only llama-server, so every CI run can afford it."""

import json

from gguf import GGMLQuantizationType as Type
from programs import calls, generate, served_tokens, serving, write_lora

from bench.llama import random_model

SIZES = {"hidden": 256, "intermediate": 128, "heads": 4, "kv_heads": 2, "head_size": 64, "vocabulary": 512}
MODEL = random_model.Model(layers=2, experts=8, top_k=2, dense_type=Type.F32, expert_type=Type.F32, **SIZES)


def test_llama_server_gives_stocks_tokens(tmp_path):
    """Float experts leave only the order of the sums to differ, which cannot change a greedy token here."""
    random_model.write(MODEL, tmp_path / "model.gguf")
    ours, log = served_tokens(tmp_path / "log", "-m", tmp_path / "model.gguf", plugin=True)
    stock, stock_log = served_tokens(tmp_path / "log", "-m", tmp_path / "model.gguf", plugin=False)
    assert ours == stock
    assert len(set(ours)) > 1
    assert calls(log)[0] >= len(ours)
    assert calls(stock_log) == (0, 0)


def test_the_counters_name_what_computes_and_keep_the_prompt_apart(tmp_path):
    """The LoRA makes the first layer take a call for each product, and the second runs as one call."""
    random_model.write(MODEL, tmp_path / "model.gguf")
    flags = "-m", tmp_path / "model.gguf", "--lora", write_lora(MODEL, tmp_path / "lora.gguf"), "--no-warmup"
    with serving("llama-server", *flags, plugin=True, HOSTMOE_WATCH=str(tmp_path)) as (address, server):
        tokens = generate(address, server)
        (counters,) = (json.loads(file.read_text()) for file in tmp_path.glob("counters-*.json"))
    layers = {each["name"]: each for each in counters["layers"]}
    products = {f"blk.0.ffn_{name}_exps.weight": 0 for name in ("gate", "up", "down")}
    assert {name: each["layer"] for name, each in layers.items()} == products | {"layer 1": 1}
    for name in products:
        assert layers[name]["decoding"]["calls"] >= len(tokens) - 1
        assert layers[name]["prompts"]["tokens"] >= 300
    assert layers["blk.0.ffn_up_exps.weight"]["decoding"]["tokens"] < 2 * len(tokens)
