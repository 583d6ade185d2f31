"""A small checkpoint for each of kt-kernel's methods. tests/checkpoint/owners checks these encodings."""

import json

import numpy as np
import torch
from safetensors.torch import save_file
from support import write_gguf

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(codes, dtype=torch.uint8):
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).flatten().view(dtype).view(len(codes), -1)


def spread(scales, like):
    rows, columns = (whole // parts for whole, parts in zip(like.shape, scales.shape, strict=True))
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def scales_for(matrix, rows, columns):
    """Powers of two, which every type holds."""
    return 2.0 ** torch.randint(-6, -4, (len(matrix) // rows, matrix.shape[1] // columns))


def e8m0(scales):
    return (scales.log2() + 127).to(torch.uint8)


def fp8(block, name, encode=lambda scales: scales):
    def make(matrix):
        scales = scales_for(matrix, block[0], block[1] or matrix.shape[1])
        codes = (matrix / spread(scales, matrix)).to(FP8)
        return {"weight": codes, name: encode(scales)}, codes.float() * spread(scales, matrix)

    return make


def four_bits(group, levels, tensors_of):
    def make(matrix):
        scales = scales_for(matrix, 1, group)
        codes = ((matrix / spread(scales, matrix))[..., None] - levels).abs().argmin(-1)
        return tensors_of(codes, scales), levels[codes] * spread(scales, matrix)

    return make


def raw_int4(codes, scales):
    shape = torch.tensor(codes.shape)
    return {"weight_packed": packed(codes, torch.int32), "weight_scale": scales.bfloat16(), "weight_shape": shape}


def gptq(codes, scales):
    zeros = packed(torch.full_like(scales.T, 7, dtype=torch.int64), torch.int32)
    return {"qweight": packed(codes, torch.int32).T, "scales": scales.half().T, "qzeros": zeros}


def mxfp4(codes, scales):
    return {"weight": packed(codes, torch.int8), "scale": e8m0(scales).view(torch.float8_e8m0fnu)}


def nvfp4(codes, scales):
    return {"weight": packed(codes), "weight_scale": (scales * 64).to(FP8), "weight_scale_2": torch.tensor(1 / 64)}


def compressed(container, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}}
    return {"quant_method": "compressed-tensors", "format": container, "config_groups": groups}


INTEGERS = torch.arange(16.0) - 8
BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
ENCODINGS = {
    "F32": (lambda matrix: ({"weight": matrix}, matrix), None),
    "BF16": (lambda matrix: ({"weight": matrix.bfloat16()}, matrix.bfloat16().float()), None),
    "FP8": (fp8((128, 128), "weight_scale_inv"), BY_BLOCK),
    "FP8_PERCHANNEL": (fp8((1, None), "weight_scale"), compressed("float-quantized", num_bits=8, type="float")),
    "MXFP8": (fp8((1, 32), "weight_scale_inv", e8m0), {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "RAWINT4": (four_bits(32, INTEGERS, raw_int4), compressed("pack-quantized", num_bits=4, type="int", group_size=32)),
    "GPTQ_INT4": (
        four_bits(128, INTEGERS, gptq),
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    ),
    "MXFP4": (four_bits(32, E2M1, mxfp4), BY_BLOCK),
    "NVFP4": (four_bits(16, E2M1, nvfp4), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
PREFIXES = {"MXFP4": "layers.{}.ffn", "MXFP8": "model.layers.{}.block_sparse_moe"}  # DeepSeek's and MiniMax's
METHODS = [*list(ENCODINGS)[1:], "LLAMAFILE"]


def write_checkpoint(folder, method, layers):
    """`layers` has gate, up and down by layer. Returns the same as the files hold them."""
    if method == "LLAMAFILE":
        return write_gguf(folder / "model.gguf", layers)
    torch.manual_seed(0)
    make, quantization = ENCODINGS[method]
    tensors, stored = {}, {layer: [] for layer in layers}
    for layer, weights in layers.items():
        names = ("w1", "w3", "w2") if method in PREFIXES else ("gate_proj", "up_proj", "down_proj")
        prefix = PREFIXES.get(method, "model.layers.{}.mlp").format(layer)
        for name, stack in zip(names, weights, strict=True):
            made = [make(torch.from_numpy(matrix)) for matrix in stack]
            stored[layer].append(np.stack([values for _, values in made]))
            for expert, (parts, _) in enumerate(made):
                tensors |= {f"{prefix}.experts.{expert}.{name}.{key}": part.contiguous() for key, part in parts.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "quantization_config": quantization}))
    return stored
