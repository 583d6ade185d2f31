"""Runs llama.cpp's own programs, with and without the plug-in."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import gguf
import numpy as np

from bench.llama import random_model

PROGRAMS = Path(os.environ["LLAMA_PROGRAMS"])
COMMAND = os.environ["HOSTMOE"]
# With its prefix it has 304 tokens. llama-results aborts unless that is a multiple of 4.
PROMPT = "".join(chr(code) for code in np.random.default_rng(0).integers(ord("A"), ord("z"), 300))
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


def write_models(models, folder):
    for name, model in models.items():
        random_model.write(model, folder / f"{name}.gguf")
    return {name: folder / f"{name}.gguf" for name in models}


def write_lora(model, path):
    """For the experts of the first layer."""
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
    halves = []
    for tensor in random_model.tensors(model):
        if re.fullmatch(r"blk\.0\..*_exps\.weight", tensor.name):
            experts, rows, columns = tensor.shape
            halves.append(random_model.Tensor(tensor.name + ".lora_a", (experts, 8, columns)))
            halves.append(random_model.Tensor(tensor.name + ".lora_b", (experts, rows, 8)))
    random_model.write_tensors(writer, halves)
    return path


def environment(**settings):
    others = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return others | {"HOSTMOE_VERBOSE": "1"} | settings


def command(program, *arguments, plugin):
    """`program` is a name among our own llama.cpp's programs, or a path."""
    return [*([COMMAND, "exec", "--"] if plugin else []), str(PROGRAMS / program), *map(str, arguments)]


def run(program, *arguments, plugin=True, succeeds=True, **settings):
    result = subprocess.run(
        command(program, *arguments, plugin=plugin),
        env=environment(**settings),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=600,
    )
    assert (result.returncode == 0) == succeeds, result.stderr[-3000:]
    return result


def calls(log):
    """Whole layers and single products."""
    counts = re.findall(r"hostmoe: ran (\d+) whole layers and (\d+) single products", log)
    return sum(int(layers) for layers, _ in counts), sum(int(products) for _, products in counts)


def logits(model, *flags, prompt=PROMPT, **settings):
    output = model.with_name("logits.gguf")
    result = run("llama-results", "-m", model, "-p", prompt, "-o", output, "-c", 512, "-v", *flags, **settings)
    values = next(tensor.data for tensor in gguf.GGUFReader(output).tensors if tensor.name == "logits")
    return values.astype(np.float64).ravel(), result.stderr


def difference(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(program, *arguments, plugin, log=subprocess.DEVNULL, port=None, **settings):
    """Unless it is given a `port`, it names one in the program's flags."""
    if port is None:
        port = free_port()
        arguments = ("--host", "127.0.0.1", "--port", port, *arguments)
    words = command(program, *arguments, plugin=plugin)
    with subprocess.Popen(words, env=environment(**settings), stdout=log, stderr=log) as server:
        try:
            wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close(), server)
            yield f"127.0.0.1:{port}", server
        finally:
            server.terminate()


def wait_for(action, server):
    for _ in range(600):
        with contextlib.suppress(OSError):
            return action()
        assert server.poll() is None
        time.sleep(0.1)
    raise TimeoutError


def ask(address, server, body, path="completion"):
    request = urllib.request.Request(f"http://{address}/{path}", json.dumps(body).encode())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.load(wait_for(lambda: direct.open(request, timeout=300), server))


def generate(address, server, prompt=PROMPT):
    body = {"prompt": prompt, "n_predict": 24, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    return ask(address, server, body)["tokens"]


def served_tokens(log_file, *flags, prompt=PROMPT, **settings):
    """The 24 tokens that llama-server generates, and its log."""
    with open(log_file, "w") as log, serving("llama-server", *flags, log=log, **settings) as (address, server):
        tokens = generate(address, server, prompt)
    return tokens, log_file.read_text(errors="replace")
