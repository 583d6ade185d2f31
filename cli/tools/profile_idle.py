"""Reports CPU time, wake-ups and system calls for each thread of a process that should be idle.

It watches for SECONDS under perf stat and then as long under strace, which would disturb the first two figures.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path


class ProfileError(Exception):
    pass


class CannotTraceError(Exception):
    pass


@dataclass
class Thread:
    id: int
    name: str
    cpu_ms: float = 0
    wake_ups: int = 0
    system_calls: dict[str, int] | None = None  # They are unknown without strace.


def read_threads(pid: int) -> dict[int, Thread]:
    """The totals so far, from /proc."""
    threads = {}
    for folder in Path(f"/proc/{pid}/task").glob("*"):
        try:
            name, _, fields = (folder / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
            switches = re.findall(r"ctxt_switches:\s*(\d+)", (folder / "status").read_text(errors="replace"))
        except OSError:
            continue  # it has just ended
        state, *_, user_ticks, system_ticks = fields.split()[:13]
        if state != "Z":
            cpu_ms = 1000 * (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")
            threads[int(folder.name)] = Thread(int(folder.name), name, cpu_ms, sum(map(int, switches)))
    if not threads:
        raise ProfileError(f"there is no process {pid}")
    return threads


def perf_stat(pid: int, seconds: float) -> str:
    """Empty if perf cannot see the kernel's side: it would then count no context switch at all."""
    if not shutil.which("perf"):
        return ""
    events = "task-clock,context-switches"
    command = ["perf", "stat", "-x", "\t", "--per-thread", "-e", events, "-p", str(pid), "--", "sleep", str(seconds)]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"}, check=False)
    return result.stderr if result.returncode == 0 and "\tcontext-switches\t" in result.stderr else ""


def measure_cpu(pid: int, seconds: float) -> tuple[dict[int, Thread], str]:
    """Also returns where the figures come from."""
    before, end = read_threads(pid), time.monotonic() + seconds
    report = perf_stat(pid, seconds)
    time.sleep(max(end - time.monotonic(), 0))
    threads = read_threads(pid)
    for thread in threads.values():
        if earlier := before.get(thread.id):
            thread.cpu_ms -= earlier.cpu_ms
            thread.wake_ups -= earlier.wake_ups
    for thread_id, value, event in re.findall(r"-(\d+)\t([\d.]+)\t\w*\t([\w-]+)\t", report):
        if (counted := threads.get(int(thread_id))) and event == "task-clock":
            counted.cpu_ms = float(value)
        elif counted:
            counted.wake_ups = int(value)
    return threads, "perf stat" if report else "/proc"


def count_system_calls(pid: int, seconds: float) -> dict[int, Counter[str]]:
    if not shutil.which("strace"):
        raise CannotTraceError("strace is not installed")
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        command = ["strace", "-f", "-ttt", "-o", log.name, "-p", str(pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            try:
                assert strace.stderr is not None
                if "attached" not in (greeting := strace.stderr.readline()):
                    raise CannotTraceError(f"strace cannot attach, perhaps for want of sudo: {greeting.strip()}")
                time.sleep(0.5)  # attaching restarts the call in which each thread sleeps
                start = time.time()
                time.sleep(seconds)
                end = time.time()
                if strace.poll() is not None:
                    raise ProfileError(f"process {pid} ended while it was watched")
            finally:
                strace.terminate()
        calls: dict[int, Counter[str]] = defaultdict(Counter)
        for line in log:
            if (call := re.match(r"(\d+) +([\d.]+) (\w+)\(", line)) and start <= float(call[2]) <= end:
                calls[int(call[1])][call[3]] += 1
        return calls


def allow_any_tracer() -> None:
    """Under Yama, strace could otherwise attach only to its own children."""
    set_ptracer, anyone = 0x59616D61, ctypes.c_ulong(-1)
    ctypes.CDLL(None).prctl(set_ptracer, anyone, 0, 0, 0)


@contextmanager
def idle_hostmoe(program: str, seconds: float, options: list[str]) -> Iterator[int]:
    command = [program, "bench", "--idle", str(2 * seconds + 60), *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=allow_any_tracer) as process:
        try:
            assert process.stdout is not None
            if process.stdout.readline() != "idle\n":
                raise ProfileError("hostmoe did not become idle")
            time.sleep(0.1)  # its first thread has yet to lie down
            yield process.pid
        finally:
            process.terminate()


def profile(pid: int, seconds: float, as_json: bool) -> None:
    threads, source = measure_cpu(pid, seconds)
    try:
        calls = count_system_calls(pid, seconds)
        for thread_id in {*threads, *calls}:
            thread = threads.setdefault(thread_id, Thread(thread_id, "(new)"))
            thread.system_calls = dict(calls[thread_id].most_common())
        then = f", then {seconds:g} s under strace"
    except CannotTraceError as error:
        print(f"hostmoe: warning: system calls are not counted, because {error}", file=sys.stderr)
        then = ""
    rows = [threads[thread_id] for thread_id in sorted(threads)]
    if as_json:
        print(json.dumps({"seconds": seconds, "cpu_source": source, "threads": [asdict(row) for row in rows]}))
        return
    print(f"Process {pid}: {seconds:g} s under {source}{then}\n")
    print(f"{'thread':>8}  {'name':<16}{'CPU ms':>10}{'wake-ups':>10}{'system calls':>14}")
    for row in rows:
        kinds = ", ".join(f"{count} {name}" for name, count in (row.system_calls or {}).items())
        total = "?" if row.system_calls is None else sum(row.system_calls.values())
        print(f"{row.id:>8}  {row.name:<16}{row.cpu_ms:>10.2f}{row.wake_ups:>10}{total:>14}  {kinds}".rstrip())


def main(hostmoe: str, words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "hostmoe profile-idle", description=__doc__, epilog="Options after -- go to hostmoe bench."
    )
    parser.add_argument("pid", type=int, nargs="?", help="a running process (default: start hostmoe bench --idle)")
    parser.add_argument("--seconds", type=float, default=10, help="default: 10")
    parser.add_argument("--json", action="store_true")
    own, options = words, []
    if "--" in own:
        own, options = own[: own.index("--")], own[own.index("--") + 1 :]
    arguments = parser.parse_args(own)
    if not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be more than 0")
    if options and arguments.pid is not None:
        parser.error("options for hostmoe bench do not apply to a running process")
    try:
        if arguments.pid is not None:
            profile(arguments.pid, arguments.seconds, arguments.json)
        else:
            with idle_hostmoe(hostmoe, arguments.seconds, options) as pid:
                profile(pid, arguments.seconds, arguments.json)
    except (ProfileError, OSError) as error:
        print(f"hostmoe: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
