"""Whole GGUF models with random weights, which llama.cpp runs like published ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray


@dataclass(frozen=True)
class Model:
    """By default, Qwen3-30B-A3B."""

    architecture: Literal["qwen3moe", "mellum", "gpt-oss"] = "qwen3moe"
    layers: int = 48
    hidden: int = 2048
    intermediate: int = 768
    experts: int = 128
    top_k: int = 8
    heads: int = 32
    kv_heads: int = 4
    head_size: int = 128
    vocabulary: int = 151936
    dense_type: Type = Type.Q4_K
    expert_type: Type = Type.Q4_K


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32
    deviation: float | None = None  # by default, what keeps a unit input at unit size
    mean: float = 0

    @property
    def size(self) -> int:
        columns, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // columns * size


def tensors(model: Model) -> Iterator[Tensor]:
    hidden, experts, is_qwen = model.hidden, model.experts, model.architecture != "gpt-oss"
    yield Tensor("token_embd.weight", (model.vocabulary, hidden), model.dense_type, deviation=2)
    yield Tensor("output.weight", (model.vocabulary, hidden), model.dense_type)
    yield Tensor("output_norm.weight", (hidden,), deviation=0.1, mean=1)
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    norms = {"attn_norm": hidden, "ffn_norm" if is_qwen else "post_attention_norm": hidden}
    if is_qwen:
        norms |= {"attn_q_norm": model.head_size, "attn_k_norm": model.head_size}
    matrices: dict[str, tuple[tuple[int, ...], Type]] = {
        "attn_q": ((queries, hidden), model.dense_type),
        "attn_k": ((keys, hidden), model.dense_type),
        "attn_v": ((keys, hidden), model.dense_type),
        "attn_output": ((hidden, queries), model.dense_type),
        "ffn_gate_inp": ((experts, hidden), Type.F32),
        "ffn_gate_exps": ((experts, model.intermediate, hidden), model.expert_type),
        "ffn_up_exps": ((experts, model.intermediate, hidden), model.expert_type),
        "ffn_down_exps": ((experts, hidden, model.intermediate), model.expert_type),
    }
    for layer in range(model.layers):
        for name, size in norms.items():
            yield Tensor(f"blk.{layer}.{name}.weight", (size,), deviation=0.1, mean=1)
        for name, (shape, kind) in matrices.items():
            # As in trained models, attention adds little to a token's state. Otherwise all tokens would grow alike,
            # and pick the same experts.
            deviation = 0.1 / math.sqrt(queries) if name == "attn_output" else None
            yield Tensor(f"blk.{layer}.{name}.weight", shape, kind, deviation)
            if not is_qwen:
                yield Tensor(f"blk.{layer}.{name}.bias", shape[:-1], deviation=0.1)
        if not is_qwen:
            yield Tensor(f"blk.{layer}.attn_sinks.weight", (model.heads,), deviation=1)


def random_q4_k(size: int, deviation: float, random: np.random.Generator) -> NDArray[np.uint8]:
    """The gguf package cannot quantize to it. Each group's minimum equals its scale, which centres the codes."""
    blocks = random.integers(0, 2**64, size // 8, np.uint64).view(np.uint8).reshape(-1, 144)
    step = deviation / 168  # that of a 6-bit scale times a centred 4-bit code
    blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
    blocks[:, 8:12] = blocks[:, 4:8]
    blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return blocks


def random_bytes(tensor: Tensor, random: np.random.Generator) -> NDArray[np.uint8]:
    deviation = tensor.deviation or 1 / math.sqrt(tensor.shape[-1])
    if tensor.type == Type.Q4_K:
        return random_q4_k(tensor.size, deviation, random)
    values = random.standard_normal(tensor.shape, np.float32) * np.float32(deviation) + np.float32(tensor.mean)
    return gguf.quantize(values, tensor.type).view(np.uint8)


def write_tensors(writer: gguf.GGUFWriter, listed: list[Tensor]) -> None:
    """One at a time, since a model may fill the memory."""
    for tensor in listed:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(1)
    for tensor in listed:
        writer.write_tensor_data(random_bytes(tensor, random))
    writer.close()


def write(model: Model, path: Path) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_block_count(model.layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.intermediate)
    writer.add_expert_feed_forward_length(model.intermediate)
    writer.add_expert_count(model.experts)
    writer.add_expert_used_count(model.top_k)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    if model.architecture == "gpt-oss":
        writer.add_sliding_window(128)

    # Text becomes a token for each byte.
    special, raw = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    words = [f"[{number}]" for number in range(model.vocabulary - len(special) - len(raw))]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + raw + words)
    writer.add_token_types([kinds.CONTROL] * len(special) + [kinds.BYTE] * len(raw) + [kinds.NORMAL] * len(words))
    write_tensors(writer, list(tensors(model)))
