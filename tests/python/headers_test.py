"""`hostmoe plan` with a name on the hub, whose real client talks to a server on loopback here."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

SIDE, EXPERTS = 512, 8
WEIGHTS = 3 * EXPERTS * SIDE * SIDE


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        asked = re.fullmatch(r"(/api/models)?/(\w+/\w+)(?:/(?:tree|resolve|revision)/main/?(.*))?", path)
        if not asked or not (root / asked[2]).is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        folder = root / asked[2]
        if not asked[1]:
            first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{2**40}")))
            part = (folder / asked[3]).read_bytes()[first : last + 1]
            self.server.sent += len(part)
            return self.answer(206, part)
        entries = [
            {"type": "file", "oid": "0", "size": file.stat().st_size, "path": str(file.relative_to(folder))}
            for file in folder.rglob("*.*")
        ]
        return self.answer(200, json.dumps(entries if "/tree/" in path else {"id": asked[2]}).encode())

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def write_gguf(path, kind):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "qwen3moe", split_max_tensors=2)
    writer.add_expert_used_count(2)
    writer.add_token_list([f"token {number}" for number in range(9000)])  # The header takes several requests.
    for name in ("gate", "up", "down"):
        shape = gguf.quant_shape_to_byte_shape((EXPERTS, SIDE, SIDE), kind)
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", np.zeros(shape, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    write_gguf(root / "org/gguf/Q8_0/Tiny-Q8_0.gguf", gguf.GGMLQuantizationType.Q8_0)
    write_gguf(root / "org/gguf/Tiny-Q4_K_M.gguf", gguf.GGMLQuantizationType.Q4_K)
    for other in ("mmproj", "dflash"):
        (root / f"org/gguf/{other}-Q8_0.gguf").write_text("no model")
    for name, model_type in [("floats", "qwen3_moe"), ("refused", "dbrx")]:
        (folder := root / "org" / name).mkdir()
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, "num_experts_per_tok": 2}))
        for number, kind in enumerate(("gate", "up", "down"), 1):
            names = [f"model.layers.0.mlp.experts.{expert}.{kind}_proj.weight" for expert in range(EXPERTS)]
            tensors = {name: np.zeros((SIDE, SIDE), np.float16) for name in names}
            save_file(tensors, folder / f"model-0000{number}-of-00003.safetensors")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def plan(hub, name, status=0):
    hub.sent = 0
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(hub.root / "home")}
    settings |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", "hostmoe", "plan", "--vram", "0", name, "--json"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout) if status == 0 else result.stderr


@pytest.mark.parametrize(
    ("name", "bits", "runtime", "words"),
    [
        ("org/floats", 16, "vllm", "vllm serve org/floats "),
        ("https://huggingface.co/org/gguf", 4.5, "llama.cpp", "-hf org/gguf -hff Tiny-Q4_K_M-00001-of-00002.gguf "),
        ("org/gguf:q8_0", 8.5, "llama.cpp", "-hf org/gguf -hff Q8_0/Tiny-Q8_0-00001-of-00002.gguf "),
    ],
)
def test_only_the_headers_are_fetched(hub, name, bits, runtime, words):
    report = plan(hub, name)
    assert (report["basis"], report["expert_bytes"]) == ("headers", WEIGHTS * bits / 8)
    assert words in report["commands"][runtime]
    assert 0 < hub.sent < report["expert_bytes"] / 8


def test_what_cannot_be_planned_is_named_as_the_user_named_it(hub):
    assert "Tiny-Q8_0, Tiny-Q4_K_M" in plan(hub, "org/gguf:Q2_K", status=1)
    assert "org/absent is no file or folder here" in plan(hub, "org/absent", status=1)
    assert " org/refused: architecture 'dbrx'" in plan(hub, "org/refused", status=1)
    assert "no such file" in plan(hub, "models/typo.gguf", status=1)
