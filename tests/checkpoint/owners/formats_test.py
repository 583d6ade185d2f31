"""Each format against its owner's decoder, in float32 so that the owner rounds nothing again."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import save_file
from torch.nn.functional import silu
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HIDDEN, INTERMEDIATE, EXPERTS = 768, 256, 2
FP8 = torch.float8_e4m3fn


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def random_fp8(*shape):
    codes = random_bytes(*shape)
    return codes.masked_fill(codes & 0x7F == 0x7F, 0).view(FP8)


def random_scales(*shape, size, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) * size).to(dtype)


def same_bits(ours, theirs):
    """E2M1 has a negative zero, and integer codes do not; adding zero drops that sign."""
    return torch.equal((ours + 0.0).view(torch.int32), (theirs.float() + 0.0).contiguous().view(torch.int32))


def swiglu_layer(weights):
    def output(states, ids, router_weights):
        gate, up = (torch.einsum("tkih,th->tki", weights[name][ids], states) for name in ("gate", "up"))
        return torch.einsum("tkhi,tki,tk->th", weights["down"][ids], silu(gate) * up, router_weights)

    return output


def write(folder, tensors, quantization, model_type="qwen3_moe", **settings):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": model_type, "quantization_config": quantization, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def check(tmp_path, decode, check_layer):
    """`make(rows, columns)` gives one matrix's tensors and the owner's values."""

    def compare(make, quantization, form, *, exact=True, intermediate=INTERMEDIATE, **settings):
        tensors, expected = {}, {}
        for name in ("gate", "up", "down"):
            shape = (HIDDEN, intermediate) if name == "down" else (intermediate, HIDDEN)
            made = [make(*shape) for _ in range(EXPERTS)]
            expected[name] = torch.stack([values.float() for _, values in made])
            for expert, (parts, _) in enumerate(made):
                tensors |= {f"model.layers.0.mlp.experts.{expert}.{name}_proj.{key}": parts[key] for key in parts}
        sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": intermediate, "num_experts": EXPERTS}
        floats = [part.dtype for part in tensors.values() if part.is_floating_point() and part.element_size() > 1]
        dtype = str(floats[0] if floats else torch.bfloat16).removeprefix("torch.")
        folder = write(tmp_path / "model", tensors, quantization, num_hidden_layers=1, dtype=dtype, **sizes, **settings)
        ours, forms = decode(folder)
        assert forms[0] == form
        for name, values in ours.items():
            assert same_bits(values, expected[name]) if exact else torch.allclose(values, expected[name], 3e-7, 0)
        is_uniform = not {"dynamic", "extra_config"} & {*(quantization or {})}
        check_layer(folder, 0, HIDDEN, EXPERTS, swiglu_layer(expected), config_states_all=is_uniform)

    return compare


@pytest.mark.parametrize(("dtype", "form"), [(torch.float32, "f32"), (torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_floats(check, dtype, form):
    def make(*shape):
        weight = (torch.randn(shape) * 0.05).to(dtype)
        return {"weight": weight}, weight

    check(make, None, form, intermediate=77)


def transformers_fp8(weight, scales):
    return Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_by_block(check, dtype):
    def make(rows, columns):
        weight, scales = random_fp8(rows, columns), random_scales(rows // 128, columns // 128, size=5e-4, dtype=dtype)
        return {"weight": weight, "weight_scale_inv": scales}, transformers_fp8(weight, scales)

    check(make, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block")


def test_mxfp8_as_transformers_has_it(check):
    def make(rows, columns):
        weight, scales = random_fp8(rows, columns), random_bytes(rows, columns // 32, low=113, high=118)
        return {"weight": weight, "weight_scale_inv": scales}, transformers_fp8(weight, scales)

    check(make, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "mxfp8")


@pytest.mark.parametrize("dtype", [torch.int8, torch.float4_e2m1fn_x2])
def test_mxfp4_as_deepseek_has_it(check, dtype):
    def make(rows, columns):
        weight = random_bytes(rows, columns // 2).view(dtype)
        scales = random_bytes(rows, columns // 32, low=118, high=123).view(torch.float8_e8m0fnu)
        return {"weight": weight, "scale": scales}, transformers_fp8(weight, scales)

    check(make, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "mxfp4", expert_dtype="fp4")


def test_mxfp4_as_gpt_oss_has_it(tmp_path, decode):
    tensors, values = {}, {}
    for name, rows, columns in [("gate_up", 2 * 96, HIDDEN), ("down", HIDDEN, 96)]:
        blocks = random_bytes(EXPERTS, rows, columns // 32, 16)
        scales = random_bytes(EXPERTS, rows, columns // 32, low=2, high=250)
        prefix = f"model.layers.0.mlp.experts.{name}_proj"
        tensors |= {f"{prefix}_blocks": blocks, f"{prefix}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    ours, _ = decode(write(tmp_path / "model", tensors, {"quant_method": "mxfp4"}, "gpt_oss"))
    assert same_bits(ours["gate"], values["gate_up"][:, ::2])
    assert same_bits(ours["up"], values["gate_up"][:, 1::2])
    assert same_bits(ours["down"], values["down"])


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8(tmp_path, decode, transposed):
    tensors, values = {}, {}
    for name, rows, columns in [("gate_up", 2 * INTERMEDIATE, HIDDEN), ("down", HIDDEN, INTERMEDIATE)]:
        weight, scales = random_fp8(EXPERTS, rows, columns), random_scales(EXPERTS, rows // 128, columns // 128, size=1)
        values[name] = transformers_fp8(weight, scales)
        for suffix, tensor in [("", weight), ("_scale_inv", scales)]:
            tensors[f"model.layers.0.mlp.experts.{name}_proj{suffix}"] = tensor.mT if transposed else tensor
    ours, _ = decode(write(tmp_path / "model", tensors, {"quant_method": "fp8"}))
    assert same_bits(torch.cat([ours["gate"], ours["up"]], 1), values["gate_up"])
    assert same_bits(ours["down"], values["down"])


def test_fp8_stacks_of_fbgemm(tmp_path, decode):
    """Llama 4: the weights are [inputs, outputs], and so are gate_up's scales, but not down's."""
    tensors, values = {}, {}
    for name, rows, columns in [("gate_up", 2 * HIDDEN, HIDDEN), ("down", HIDDEN, HIDDEN)]:
        weight, scales = random_fp8(EXPERTS, rows, columns), random_scales(EXPERTS, rows, 1, size=1)
        values[name] = transformers_fp8(weight, scales)
        prefix = f"model.layers.0.feed_forward.experts.{name}_proj"
        tensors |= {prefix: weight.mT, f"{prefix}_scale": scales if name == "down" else scales.mT}
    ours, _ = decode(write(tmp_path / "model", tensors, {"quant_method": "fbgemm_fp8"}, "llama4_text"))
    assert same_bits(torch.cat([ours["gate"], ours["up"]], 1), values["gate_up"])
    assert same_bits(ours["down"], values["down"])


def compressed(preset, packing=None, **changes):
    """The scheme, its compressor and the config that names them."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    name = packing or infer_module_format(torch.nn.Linear, scheme).value
    groups = {"a": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}
    return scheme, BaseCompressor.get_value_from_registry(name), config


@pytest.mark.parametrize(
    ("preset", "changes", "dtype", "form", "intermediate"),
    [
        ("FP8", {}, torch.float32, "fp8", 77),
        ("FP8_DYNAMIC", {}, torch.bfloat16, "fp8", 77),
        ("FP8_BLOCK", {}, torch.float32, "fp8_block", 160),
        ("MXFP8A16", {}, torch.bfloat16, "mxfp8", 96),
        ("MXFP4A16", {}, torch.bfloat16, "mxfp4", 96),
        ("W8A8", {}, torch.float16, "int8", 77),
        ("W4A16", {"group_size": 32}, torch.bfloat16, "int4", 96),
        ("W4A16", {"group_size": 64}, torch.float16, "q4_0", 192),
        ("W4A16", {"group_size": 32}, torch.float32, "int4_any", 96),
        ("W4A16", {}, torch.bfloat16, "int4_by_128", 256),
        ("W4A16", {"strategy": "channel", "group_size": None}, torch.float16, "int4_by_128", 96),
        ("W4A16_ASYM", {}, torch.bfloat16, "int4_by_128", 256),
        ("W4A16_ASYM", {"group_size": 32}, torch.float16, "int4_any", 96),
        ("W8A16", {"strategy": "group", "group_size": 128}, torch.float16, "q8_0", 256),
        ("W8A16", {"strategy": "channel", "group_size": None}, torch.bfloat16, "int8_any", 96),
        ("W8A16", {"strategy": "group", "group_size": 32, "symmetric": False}, torch.float32, "int8_any", 96),
        ("W4A8", {"packing": "int-quantized"}, torch.bfloat16, "int8_any", 256),
        ("W4A8", {"packing": "int-quantized", "group_size": 32}, torch.float16, "q8_0", 96),
        ("W4A16", {"num_bits": 2}, torch.bfloat16, "int2", 256),
        ("W4A16_ASYM", {"num_bits": 2, "group_size": 32}, torch.float16, "int4_any", 96),
        ("W4A16_ASYM", {"num_bits": 3, "group_size": 64}, torch.float16, "int3", 192),
        ("W4A16_ASYM", {"num_bits": 6}, torch.bfloat16, "int8_any", 256),
    ],
)
def test_compressed_tensors(check, preset, changes, dtype, form, intermediate):
    scheme, compressor, config = compressed(preset, **changes)
    kind = scheme.weights
    step = {6: 0.004, 8: 3e-4 if kind.type == "float" else 1e-3}.get(kind.num_bits, 0.02)
    most = min(8, 2 ** (kind.num_bits - 1))

    def make(rows, columns):
        height, width = kind.block_structure or (1, kind.group_size or columns)
        shape = (1,) if kind.strategy == "tensor" else (-(-rows // height), -(-columns // width))
        scales = random_scales(*shape, size=step, dtype=dtype)
        state = {"weight": torch.randn(rows, columns) * 0.05, "weight_scale": scales}
        if not kind.symmetric:
            state["weight_zero_point"] = torch.randint(-most, most, shape, dtype=torch.int8)
        parts = compressor.compress(state, scheme)
        exact = {"weight_scale": scales.float()} if parts["weight_scale"].dtype == dtype else {}
        return parts, compressor.decompress(parts | exact, scheme)["weight"]

    check(make, config, form, intermediate=intermediate)


# The global scale multiplies our product, but their block scales. That rounds alike only for a power of 2.
@pytest.mark.parametrize("exact", [True, False])
def test_nvfp4_of_compressed_tensors(check, exact):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme, _, config = compressed("NVFP4A16")

    def make(rows, columns):
        packed, scales = random_bytes(rows, columns // 2), random_fp8(rows, columns // 16)
        divisor = torch.tensor([4096.0]) if exact else random_scales(1, size=4096)
        codes = unpack_fp4_from_uint8(packed, rows, columns, torch.float32)
        values = dequantize(codes, scales.float(), args=scheme.weights, global_scale=divisor)
        parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}
        return parts | {"input_global_scale": torch.ones(1)}, values

    check(make, config, "nvfp4", exact=exact, intermediate=192)


@pytest.fixture
def nvfp4_tensor(monkeypatch):
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)  # PyTorch has dropped it
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    return NVFP4QTensor


def test_transposed_nvfp4_stacks_of_modelopt(tmp_path, decode, nvfp4_tensor):
    tensors, values, factor = {}, {}, torch.tensor(2.0**-9)
    for name, shape in [("gate_up", (EXPERTS, 2 * 192, HIDDEN)), ("down", (EXPERTS, HIDDEN, 192))]:
        codes, scales, _ = nvfp4_tensor.quantize(torch.randn(shape), 16, weights_scaling_factor_2=factor)
        values[name] = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        parts = {"": codes._quantized_data.mT, "_weight_scale": scales.mT, "_weight_scale_2": factor.clone()}
        tensors |= {f"model.layers.0.feed_forward.experts.{name}_proj{key}": parts[key] for key in parts}
    ours, _ = decode(write(tmp_path / "model", tensors, {"quant_method": "modelopt"}, "llama4_text"))
    assert same_bits(torch.cat([ours["gate"], ours["up"]], 1), values["gate_up"])
    assert same_bits(ours["down"], values["down"])


@pytest.mark.parametrize("exact", [True, False])
def test_nvfp4_of_modelopt(check, nvfp4_tensor, exact):
    def make(*shape):
        factor = torch.tensor(2.0**-13) if exact else None
        codes, scales, factor = nvfp4_tensor.quantize(torch.randn(shape) * 0.05, 16, weights_scaling_factor_2=factor)
        values = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        parts = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
        return parts | {"input_scale": torch.tensor(1.0)}, values

    check(make, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", exact=exact, intermediate=192)


def test_nvfp4_stacks_of_inkling(tmp_path, decode, nvfp4_tensor):
    tensors, values, factor = {}, {}, torch.tensor(2.0**-9)
    for name, shape in [("w13", (EXPERTS, 2 * 192, HIDDEN)), ("w2", (EXPERTS, HIDDEN, 192))]:
        codes, scales, _ = nvfp4_tensor.quantize(torch.randn(shape), 16, weights_scaling_factor_2=factor)
        values[name] = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        parts = {"": codes._quantized_data, ".scale": scales, ".scale2": factor.repeat(EXPERTS)}
        parts |= {".input_amax": torch.ones(1), ".original_shape": torch.tensor(shape)}
        tensors |= {f"model.llm.layers.0.mlp.experts.{name}_weight{key}": parts[key] for key in parts}
    ours, _ = decode(write(tmp_path / "model", tensors, None, "inkling_mm_model"))
    assert same_bits(torch.stack([ours["gate"], ours["up"]], 2).flatten(1, 2), values["w13"])
    assert same_bits(ours["down"], values["w2"])


@pytest.mark.parametrize(
    ("checkpoint_format", "bits", "group", "form", "intermediate"),
    [
        ("gptq", 4, 128, "int4_by_128", 192),
        ("gptq_v2", 4, 32, "int4_any", 96),
        ("gptq", 4, -1, "int4_by_128", 256),
        ("gptq", 8, 128, "int8_any", 256),
        ("gptq_v2", 8, 32, "int8_any", 96),
        ("gptq", 2, 64, "int2", 192),
        ("gptq_v2", 2, 32, "int4_any", 96),
        ("gptq", 3, 128, "int3", 256),
        ("gptq_v2", 3, 32, "int4_any", 96),
    ],
)
def test_gptq(check, checkpoint_format, bits, group, form, intermediate):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def make(rows, columns):
        module = TorchLinear(bits, group, sym=False, desc_act=False, in_features=columns, out_features=rows)
        groups = len(module.scales)
        linear = torch.nn.Linear(columns, rows, bias=False)
        module.pack_original(
            linear, random_scales(rows, groups, size=0.08 / 2**bits), torch.randint(2**bits, (rows, groups)).float()
        )
        stored_scales, module.scales = module.scales, module.scales.float()
        module.post_init()
        values = module.dequantize_weight().T
        if checkpoint_format == "gptq":
            convert_gptq_v2_to_v1_format_module(module, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        return {name: getattr(module, name) for name in ("qweight", "qzeros", "g_idx")} | {
            "scales": stored_scales
        }, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": checkpoint_format}
    check(make, config, form, intermediate=intermediate)


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("config", "form", "intermediate"),
    [
        ({"quant_method": "awq", "version": "GEMM", "group_size": 128}, "int4_by_128", 256),
        ({"quant_method": "awq", "group_size": 32}, "int4_any", 96),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "group_size": 64}, "int4_any", 192),
    ],
)
def test_awq(check, config, form, intermediate):
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    def make(rows, columns):
        group = config["group_size"]
        scales = random_scales(columns // group, rows, size=0.005, dtype=torch.float16)
        parts = {"qweight": random_words(columns, rows // 8), "qzeros": random_words(columns // group, rows // 8)}
        return parts | {"scales": scales}, dequantize_gemm(*parts.values(), scales.float(), 4, group).T

    check(make, config | {"bits": 4}, form, intermediate=intermediate)


@pytest.mark.parametrize(
    ("config", "bits", "stored", "form"),
    [
        ({"quant_method": "gptq", "bits": 4, "sym": True}, 4, 7, "int4_by_128"),
        ({"quant_method": "gptq", "bits": 4, "sym": True}, 4, 8, "int4_by_128"),
        ({"quant_method": "gptq", "bits": 4}, 4, 8, "int4_by_128"),
        ({"quant_method": "gptq", "bits": 4, "sym": True, "checkpoint_format": "gptq_v2"}, 4, 7, "int4_by_128"),
        ({"quant_method": "gptq", "bits": 4, "sym": True, "dynamic": {"+:.*": {"bits": 8}}}, 8, 127, "q8_0"),
        (
            {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 8, "sym": True},
            8,
            127,
            "q8_0",
        ),
    ],
)
def test_symmetric_weights_have_the_middle_code_however_it_is_stored(check, config, bits, stored, form):
    def make(rows, columns):
        codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
        scales = random_scales(columns // 128, rows, size=0.08 / 2**bits, dtype=torch.float16)

        def words(values):
            return (values if bits == 8 else values[:, ::2] | values[:, 1::2] << 4).contiguous().view(torch.int32)

        zeros = torch.full(scales.shape, stored, dtype=torch.uint8)
        values = (codes.float() - 2 ** (bits - 1)) * scales.float().T.repeat_interleave(128, 1)
        return {"qweight": words(codes).T, "qzeros": words(zeros), "scales": scales}, values

    check(make, config | {"group_size": 128}, form)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("packing", "bits", "form"),
    [
        ("auto_round", 4, "int4_by_128"),
        ("auto_round", 3, "int3"),
        ("auto_round:gptq", 2, "int2"),
        ("auto_round:auto_gptq", 3, "int3"),
        ("auto_round", 5, "int8_any"),
    ],
)
def test_auto_round(check, packing, bits, form, symmetric):
    """Its own packing stores a zero point as it is, and GPTQ's less one. Fields run on across the ends of words."""

    def words(fields):
        stream = np.unpackbits(fields.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
        return torch.from_numpy(np.packbits(stream.reshape(len(fields), -1), axis=-1, bitorder="little").view(np.int32))

    def make(rows, columns):
        codes = torch.randint(2**bits, (rows, columns))
        scales = random_scales(columns // 128, rows, size=0.08 / 2**bits, dtype=torch.float16)
        zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, scales.shape)
        values = (codes - zeros.T.repeat_interleave(128, 1)) * scales.float().T.repeat_interleave(128, 1)
        return {
            "qweight": words(codes).T,
            "qzeros": words(zeros - int(packing != "auto_round")),
            "scales": scales,
        }, values

    config = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "group_size": 128}
    check(make, config | {"sym": symmetric}, form)


GGUF_TYPES = (
    "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M"
)


@pytest.mark.parametrize("name", [*GGUF_TYPES.split(), "TQ1_0", "TQ2_0", "MXFP4", "NVFP4", "F16", "BF16", "F32"])
def test_gguf(tmp_path, decode, name):
    kind = gguf.GGMLQuantizationType[name]
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(1).integers(256, size=(4 * 256 * 256 // columns, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    data = blocks[(largest > 1e-30) & (largest < 1e30)][: 2 * 256 * 256 // columns].reshape(2, 256, -1)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for projection in ("gate", "up", "down"):
        writer.add_tensor(f"blk.0.ffn_{projection}_exps.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert same_bits(decode(tmp_path / "model.gguf")[0]["down"], torch.from_numpy(gguf.dequantize(data, kind)))
