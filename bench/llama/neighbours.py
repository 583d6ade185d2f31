"""Times a model while other programs want the same cores."""

import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .runs import environment, llama_bench

NEIGHBOURS = ("nothing", "one-busy", "two-busy", "server")


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        command, env=environment(None), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextlib.contextmanager
def generating_server(programs: Path, model: Path) -> Iterator[None]:
    """A stock llama-server, with a client that always has a request open."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    has_answered = threading.Event()

    def ask(server: subprocess.Popen[bytes]) -> None:
        while server.poll() is None:
            body = {"prompt": "Once", "n_predict": 256 if has_answered.is_set() else 1, "ignore_eos": True}
            with contextlib.suppress(OSError, http.client.HTTPException):
                connection = http.client.HTTPConnection("127.0.0.1", port)
                connection.request("POST", "/completion", json.dumps(body))
                if connection.getresponse().status == 200:
                    has_answered.set()
                    continue
            time.sleep(0.1)

    with running([str(programs / "llama-server"), "-m", str(model), "-c", "512", "--port", str(port)]) as server:
        threading.Thread(target=ask, args=(server,), daemon=True).start()
        if not has_answered.wait(300):
            sys.exit("the second server did not answer")
        yield


def compare(
    programs: Path,
    model: Path,
    preloads: Mapping[str, Path | None],
    neighbours: Sequence[str],
    rounds: int,
    flags: list[str],
) -> None:
    print(f"Tokens a second, and peak MB: medians of {rounds} alternated rounds, with their range\n")
    print(f"| Beside | Measure | {' | '.join(preloads)} |\n|---|---|{'---|' * len(preloads)}")
    for neighbour in neighbours:
        with contextlib.ExitStack() as others:
            for _ in range({"one-busy": 1, "two-busy": 2}.get(neighbour, 0)):
                others.enter_context(running([sys.executable, "-c", "while True: pass"]))
            if neighbour == "server":
                others.enter_context(generating_server(programs, model))
            runs = [[llama_bench(programs, model, each, flags) for each in preloads.values()] for _ in range(rounds)]
        for measure in ("prompt", "generation", "peak"):
            columns = [[run[measure] for run in column] for column in zip(*runs, strict=True)]
            if measure != "peak":
                columns = [[1000 / milliseconds for milliseconds in column] for column in columns]
            cells = [f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in columns]
            print(f"| {neighbour} | {measure} | {' | '.join(cells)} |", flush=True)
