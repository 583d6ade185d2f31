"""Runs your model in your llama.cpp without hostmoe and with it, in turns, and prints the medians side by side.

Give the command with which you start llama-server, flags and all, or one for llama-bench. A GGUF file alone stands for
`llama-server -m FILE`. Each run starts the program anew, and a server gets a free port on this machine.
"""

from __future__ import annotations

import argparse
import http.client
import itertools
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

TITLES = {
    "prompt_tokens_per_s": "Prompt, tokens a second",
    "generation_tokens_per_s": "Generation, tokens a second",
    "peak_memory_mb": "Peak resident memory, MB",
    "start_seconds": "Start and first token, seconds",
}
SIDES = ("without", "with")
OFFLOAD_SETTINGS = ("GGML_OP_OFFLOAD_MIN_BATCH=", "--no-op-offload")
LOOPBACK = "127.0.0.1"


class CompareError(Exception):
    pass


class Run:
    """One start of the user's program."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self.command, self.log, self.output = command, folder / "log", folder / "output"
        self.peak_memory_mb: float | None = None
        self.status = 0
        preloads = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
        others = ":".join(each for each in preloads if "libhostmoe-llama" not in each)
        with self.log.open("w") as log, self.output.open("w") as output:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "LD_PRELOAD": others},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=log,
                start_new_session=True,  # The command may be a script, whose children must end with it.
            )

    def has_ended(self, *, wait: bool = False) -> bool:
        """Only wait4 tells how much memory a child has had."""
        if self.peak_memory_mb is None:
            pid, self.status, usage = os.wait4(self.process.pid, 0 if wait else os.WNOHANG)
            if pid != 0:
                self.peak_memory_mb, self.process.returncode = usage.ru_maxrss * 1024 / 1e6, 0
        return self.peak_memory_mb is not None

    def peak_of_session_mb(self) -> float:
        """A script that is killed has not waited for its server, whose memory is then missing from its own."""
        peaks = [0.0]
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(OSError, IndexError):
                if os.getsid(int(status.parent.name)) == self.process.pid:
                    peaks.append(int(status.read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024 / 1e6)
        return max(peaks)

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()

    def failure(self, what: str) -> CompareError:
        return CompareError(
            "\n".join([f"`{' '.join(self.command)}` {what}. Its last words were:", *self.lines()[-15:]])
        )


@contextmanager
def running(command: list[str]) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="hostmoe-compare-") as folder:
        run = Run(command, Path(folder))
        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.process.pid, signal.SIGKILL)
            run.has_ended(wait=True)


class Server:
    def __init__(self, port: int, key: str) -> None:
        self.port, self.key = port, key

    def request(self, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(LOOPBACK, self.port)
        try:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def is_ready(self) -> bool:
        try:
            return self.request("/health")[0] != http.client.SERVICE_UNAVAILABLE
        except ConnectionRefusedError:
            return False

    def ask(self, path: str, body: dict[str, Any]) -> Any:
        status, answer = self.request(path, body)
        if status != http.client.OK:
            raise CompareError(f"the server answered {path} with {status}: {answer.decode(errors='replace')}")
        return json.loads(answer)

    def complete(self, prompt: list[int], count: int) -> Any:
        options = {"n_predict": count, "ignore_eos": True, "cache_prompt": False, "seed": 1}
        return self.ask("/completion", {"prompt": prompt, **options})["timings"]


def time_server(command: list[str], prompt_tokens: int, new_tokens: int) -> tuple[dict[str, float], list[str]]:
    with socket.create_server((LOOPBACK, 0)) as listener:
        server = Server(listener.getsockname()[1], os.urandom(16).hex())
    began = time.monotonic()
    # The last address counts, and our key is accepted beside any of the user's own.
    with running([*command, "--host", LOOPBACK, "--port", str(server.port), "--api-key", server.key]) as run:
        try:
            while not server.is_ready():
                if run.has_ended():
                    raise run.failure("ended before it was ready")
                time.sleep(0.05)
            # Real text is routed unevenly, as random tokens are not. This file has both English and code.
            text = server.ask("/tokenize", {"content": Path(__file__).read_text()})["tokens"]
            server.complete(text[:8], 1)
            start_seconds = time.monotonic() - began
            timings = server.complete([text[index % len(text)] for index in range(prompt_tokens)], new_tokens)
        except (OSError, http.client.HTTPException) as error:
            raise run.failure(f"stopped answering ({error})") from None
        figures = timings["prompt_per_second"], timings["predicted_per_second"], run.peak_of_session_mb(), start_seconds
        return dict(zip(TITLES, figures)), run.lines()  # noqa: B905, since Python 3.8 has no `strict`


def time_bench(command: list[str], prompt_tokens: int, new_tokens: int) -> tuple[dict[str, float], list[str]]:
    usual = {("-p", "--n-prompt"): prompt_tokens, ("-n", "--n-gen"): new_tokens, ("-r", "--repetitions"): 1}
    flags = [word for names, value in usual.items() if not {*names} & {*command} for word in (names[0], str(value))]
    with running([*command, *flags, "-o", "json"]) as run:
        if run.has_ended(wait=True) and run.status != 0:
            raise run.failure("failed")
        rows = json.loads(run.output.read_text(errors="replace"))
        if [(row["n_prompt"] > 0, row["n_gen"] > 0) for row in rows] != [(True, False), (False, True)]:
            raise CompareError("llama-bench must time one prompt and one generation: give each flag a single value")
        figures = rows[0]["avg_ts"], rows[1]["avg_ts"], run.peak_memory_mb or 0
        return dict(zip(TITLES, figures)), run.lines()  # noqa: B905


def check_plugin_computed(log: list[str]) -> None:
    said = [line for line in log if line.startswith("hostmoe:")]
    if not any("compute the experts" in line for line in said):
        cause = "\n".join(said) or "It never started, so the program does not seem to use ggml's shared libraries."
        raise CompareError(f"hostmoe computed no experts, so there is nothing to compare.\n{cause}")


def compare(commands: dict[str, list[str]], given: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    is_bench = any(Path(word).name == "llama-bench" for word in commands["without"])
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in SIDES}
    for number in range(given.rounds):
        # Neither side always comes first, so a machine that speeds up or slows down favours neither.
        for side in SIDES if number % 2 else reversed(SIDES):
            print(f"Round {number + 1} of {given.rounds}, {side} hostmoe", file=sys.stderr)
            figures, log = (time_bench if is_bench else time_server)(commands[side], given.prompt, given.tokens)
            if side == "with":
                check_plugin_computed(log)
            runs[side].append(figures)
    return runs


def report(runs: dict[str, list[dict[str, float]]], as_json: bool) -> None:
    keys = list(runs["with"][0])
    medians = {side: {key: statistics.median(run[key] for run in runs[side]) for key in keys} for side in SIDES}
    if as_json:
        print(json.dumps({**medians, "runs": runs}))
        return
    print(f"{'':<32}{'without hostmoe':>26}{'with hostmoe':>26}{'ratio':>8}")
    for key in keys:
        cells, digits = [], 0 if medians["without"][key] >= 100 else 1
        for side in SIDES:
            values = [run[key] for run in runs[side]]
            spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
            cells.append(f"{medians[side][key]:.{digits}f}{spread}")
        print(f"{TITLES[key]:<32}{cells[0]:>26}{cells[1]:>26}{medians['with'][key] / medians['without'][key]:>8.2f}")


def commands_for(hostmoe: str, words: list[str]) -> dict[str, list[str]]:
    """Each side's command. The user's may begin with variables and `hostmoe exec`, as those of `hostmoe plan` do."""
    words = words[1:] if words[:1] == ["--"] else words
    variables = list(itertools.takewhile(re.compile(r"\w+=").match, words))
    words = words[len(variables) :]
    if is_planned := words[:2] == ["hostmoe", "exec"]:
        words = words[3:] if words[2:3] == ["--"] else words[2:]
    if not words:
        return {}
    if words[0].lower().endswith(".gguf"):
        words = ["llama-server", "-m", *words]
    stock = [*variables, *words]
    # These keep prompts on the CPU because hostmoe is fast there, and would only hold back llama.cpp alone.
    if ours := [word for word in stock if is_planned and word.startswith(OFFLOAD_SETTINGS)]:
        print(f"Without hostmoe, the command runs without {' and '.join(ours)}", file=sys.stderr)
    return {
        "without": ["env", *(word for word in stock if word not in ours)],
        "with": ["env", *variables, hostmoe, "exec", "--", *words],
    }


def main(hostmoe: str, words: list[str]) -> int:
    parser = argparse.ArgumentParser("hostmoe compare", description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=3, help="starts of each side (default: 3)")
    parser.add_argument("--prompt", type=int, default=512, help="tokens of the prompt (default: 512)")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to generate (default: 64)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: llama-server -m model.gguf -c 8192")
    given = parser.parse_args(words)
    if min(given.rounds, given.prompt, given.tokens - 1) < 1:
        parser.error("--rounds and --prompt must be 1 or more, and --tokens 2 or more")
    if not (commands := commands_for(hostmoe, given.command)):
        parser.error("give a command, as in `hostmoe compare -- llama-server -m MODEL`")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # That ends the program too.
    try:
        report(compare(commands, given), given.json)
    except (CompareError, OSError, json.JSONDecodeError) as error:
        print(f"hostmoe: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
