"""The README's command on one small model. It needs only llama-server, so every CI run can afford it."""

from gguf import GGMLQuantizationType as Type
from programs import calls, served_tokens

from bench.llama import random_model


def test_llama_server_gives_stocks_tokens(tmp_path):
    """Float experts leave only the order of the sums to differ, which cannot change a greedy token here."""
    sizes = {"hidden": 256, "intermediate": 128, "heads": 4, "kv_heads": 2, "head_size": 64, "vocabulary": 512}
    model = random_model.Model(layers=2, experts=8, top_k=2, dense_type=Type.F32, expert_type=Type.F32, **sizes)
    random_model.write(model, tmp_path / "model.gguf")
    ours, log = served_tokens(tmp_path / "log", "-m", tmp_path / "model.gguf", plugin=True)
    stock, stock_log = served_tokens(tmp_path / "log", "-m", tmp_path / "model.gguf", plugin=False)
    assert ours == stock
    assert len(set(ours)) > 1
    assert calls(log)[0] >= len(ours)
    assert calls(stock_log) == (0, 0)
