"""Runs a command line as `hostmoe plan` has printed it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

HANG_SECONDS = 1200


def printed_command(runtime, model, *options):
    report = subprocess.check_output([os.environ["HOSTMOE"], "plan", model, "--json", *map(str, options)])
    return json.loads(report)["commands"][runtime]


def search_path(*folders):
    """A user's shell finds hostmoe and the runtime in the environment that is active."""
    first = [*folders, Path(os.environ["HOSTMOE"]).parent, Path(sys.executable).parent]
    return os.pathsep.join([*map(str, first), os.environ["PATH"]])


def completion_from(line, log, prompt, **variables):
    """Only an address is added to the line, since a server would otherwise take a fixed port on every interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = json.dumps({"prompt": prompt, "max_tokens": 4, "temperature": 0}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    with log.open("w") as output:
        server = subprocess.Popen(
            ["sh", "-c", f"{line} --host 127.0.0.1 --port {port}"],
            env=os.environ | {"PATH": search_path()} | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + HANG_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                return json.load(direct.open(request, timeout=HANG_SECONDS))
            except urllib.error.URLError as error:
                if getattr(error, "code", 503) != 503:
                    raise
            time.sleep(0.3)
        raise AssertionError(log.read_text(errors="replace")[-5000:])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
