"""A layer in each format, on the GPU tier with some runtime's kernel, against the reference."""

import gguf
import numpy as np
import torch
from published import ENCODINGS, compressed, packed, scales_for, spread, write_checkpoint
from stand_in_gpu import standing_in
from support import TOP_K, error_of, random_call, random_weights, reference

import hostmoe
from hostmoe._gpu import device, start
from hostmoe._runtimes import call_on_stream

SIZES = {"experts": 8, "hidden": 256}
WIDTH = 256


def with_zero_points(matrix):
    scales = scales_for(matrix, 1, 64)
    zeros = torch.randint(6, 10, scales.shape)
    codes = (matrix / spread(scales, matrix) + spread(zeros, matrix)).round().clamp(0, 15).long()
    tensors = {"qweight": packed(codes, torch.int32).T, "scales": scales.half().T}
    tensors["qzeros"] = packed(zeros.T - 1, torch.int32)
    return tensors, (codes - spread(zeros, matrix)) * spread(scales, matrix)


def bytes_by_group(matrix):
    scales = scales_for(matrix, 1, 64) / 16
    codes = (matrix / spread(scales, matrix)).round().clamp(-128, 127)
    tensors = {"weight_packed": (codes + 128).to(torch.uint8).view(torch.int32), "weight_scale": scales.bfloat16()}
    return tensors | {"weight_shape": torch.tensor(codes.shape)}, codes * spread(scales, matrix)


def bytes_by_row(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 127
    codes = (matrix / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


ENCODINGS |= {
    "F16": (lambda matrix: ({"weight": matrix.half()}, matrix.half().float()), None),
    "INT4_ZERO_POINTS": (with_zero_points, {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False}),
    "INT8": (bytes_by_group, compressed("pack-quantized", num_bits=8, type="int", group_size=64)),
    "INT8_PERCHANNEL": (bytes_by_row, compressed("int-quantized", num_bits=8, type="int", strategy="channel")),
}
SAFETENSORS = list(ENCODINGS)

# Each has the places of its blocks' f16 scales, and what to put there.
GGUF_TYPES = {
    "Q8_0": {0: 1e-3},
    "Q4_0": {0: 2e-2},
    "Q4_K": {0: 4e-4, 2: 3e-3},
    "Q5_K": {0: 2e-4, 2: 3e-3},
    "Q6_K": {208: 6e-5},
    "MXFP4_BLOCKS": {},
}


def write_blocks(folder, name):
    """The gguf package decodes the K formats but cannot make them, so the blocks are random."""
    kind, random = gguf.GGMLQuantizationType[name.removesuffix("_BLOCKS")], np.random.default_rng(0)
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    writer, stored = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe"), []
    writer.add_expert_used_count(TOP_K)
    for matrix in ("gate", "up", "down"):
        blocks = random.integers(0, 256, (SIZES["experts"], WIDTH, WIDTH // columns, size), np.uint8)
        for offset, scale in GGUF_TYPES.get(name, {size - 4: 1e-2, size - 2: 1e-2}).items():
            blocks[..., offset : offset + 2] = np.float16([scale]).view(np.uint8)
        if name == "MXFP4_BLOCKS":
            blocks[..., 0] = random.integers(120, 123, blocks.shape[:-1])
        rows = blocks.reshape(SIZES["experts"], WIDTH, -1)
        writer.add_tensor(f"blk.0.ffn_{matrix}_exps.weight", rows, raw_dtype=kind)
        stored.append(gguf.dequantize(rows, kind))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return folder / "model.gguf", stored


def assert_tier_computes(
    folder, method, kernel, *, decodes, dtype=torch.float32, tolerance=1e-4, activation=None, precise=True
):
    """A prompt goes in waves and through the cache, and single tokens then through the cache.

    With an activation, the reference is the CPU alone.
    """
    if method in SAFETENSORS:
        path, weights = folder, write_checkpoint(folder, method, {0: random_weights(**SIZES, intermediate=WIDTH)})[0]
    else:
        path, weights = write_blocks(folder, method)
    layer, said = hostmoe.Backend().load(hostmoe.Checkpoint(path).experts(0, activation), precise=precise), []
    with standing_in("cached"):
        tier = start.start_tier(
            start.Offer(device.gpu_of(None), [(layer, kernel)], TOP_K, dtype, 1 << 30, False), said.append
        )
        assert tier is not None, said
        assert tier.layers[layer].kernel.decodes == decodes
        kernel_calls = []
        for seed, tokens in enumerate((40, 1, 1, 1, 3)):
            states, ids, shares = random_call(tokens, seed, **SIZES)
            inputs = [torch.from_numpy(states).to(dtype), torch.from_numpy(ids), torch.from_numpy(shares)]

            def on_cpu(skipped, meanwhile, inputs=inputs):
                kernel_calls.append(skipped is not None)
                return call_on_stream(layer, None, inputs, meanwhile, skipped=skipped)

            output = tier.forward(layer, inputs, on_cpu, lambda: None)
            rounded = inputs[0].float().numpy(), ids, shares
            expected = layer.forward(*rounded) if activation else reference(weights, *rounded)
            assert error_of(output.float(), expected) < tolerance
        assert kernel_calls == [True] * 4  # Nothing has fallen back on the CPU alone.
        assert tier.counters().streamed_experts > 0
