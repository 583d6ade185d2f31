"""Changed copies of a model's folder."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file


def copy_of(folder, destination, **settings):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    config = destination / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return destination


def quantized_copy(folder, destination, pattern, quantize, quantization_config):
    """Returns the values that the tensors which match `pattern` now stand for."""
    file = copy_of(folder, destination, quantization_config=quantization_config) / "model.safetensors"
    tensors, values = load_file(file), {}
    for name in [name for name in tensors if re.search(pattern, name)]:
        stored, values[name] = quantize(tensors[name])
        tensors |= {name + suffix: tensor for suffix, tensor in stored.items()}
    save_file(tensors, file)
    return values


def int8_copy(folder, destination, pattern, ignored):
    def to_int8(weights):
        scales = weights.abs().amax(1, keepdim=True) / 127
        codes = (weights / scales).round().to(torch.int8)
        return {"": codes, "_scale": scales}, codes * scales

    integers = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": integers | {"strategy": "channel", "dynamic": False},
        "input_activations": integers | {"strategy": "token", "dynamic": True},
    }
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": scheme}}
    return quantized_copy(folder, destination, pattern, to_int8, config | {"ignore": ignored})


def rewrite(folder, change):
    """`change` gets the tensors by name, and returns those that the folder is to have."""
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file)
    return folder
