"""Starts a real SGLang server on loopback, and talks to it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import requests

SGLANG_SERVE = [sys.executable, str(Path(sys.executable).with_name("sglang")), "serve"]
LAUNCHER = [sys.executable, "-m", "hostmoe.sglang"]
ON_THE_CPU = ["--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"]
ON_THE_CPU += ["--skip-tokenizer-init", "--max-total-tokens", "1024"]
HANG_SECONDS = 900
PROMPTS = [np.random.default_rng(length).integers(3, 128, length).tolist() for length in (1, 7, 90)]


class Server:
    def __init__(self, process, port, log):
        self.process, self.url, self.log = process, f"http://127.0.0.1:{port}", log

    def wait_until_ready(self):
        deadline = time.monotonic() + HANG_SECONDS
        while "ready to roll" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.5)

    def generate(self, prompts, count):
        """For each prompt, the greedy tokens and the logarithms of their probabilities."""
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        request = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
        response = requests.post(f"{self.url}/generate", json=request, timeout=HANG_SECONDS)
        assert response.ok, self.log.read_text()
        steps = [answer["meta_info"]["output_token_logprobs"] for answer in response.json()]
        return [[step[1] for step in each] for each in steps], [[step[0] for step in each] for each in steps]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(folder, command, model, *arguments, **variables):
    """`folder` is an empty one for the server's files."""
    port, log = free_port(), folder / "log"
    address = ["--host", "127.0.0.1", "--port", str(port)]
    # With its usual TCP store, PyTorch would listen on every interface.
    variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "store").as_uri()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--model-path", model, *address, *ON_THE_CPU, "--sleep-on-idle", *arguments],
            env=os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        server = Server(process, port, log)
        server.wait_until_ready()
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
